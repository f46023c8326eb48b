"""Federate LoRA adapters on a pretrained encoder: `python fedex_lora.py [QUESTIONS.csv]`.

It needs `pip install 'manyarms[pretrained]'`, and downloads all-MiniLM-L6-v2 (90 MB). The CSV file has the
columns `text` and `label`, as Banking77 does. Without one, the questions are made from templates.
"""

import sys
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import peft
import transformers

import manyarms

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OPENINGS = ["", "Hello, ", "Please help, ", "Since Monday ", "I think ", "It seems that "]
ENDINGS = [".", " again.", ", what now?", ", can you check?", " and I am worried."]
PROBLEMS = {
    "card": ["my card was stolen", "I lost my wallet", "the machine kept my card"],
    "transfer": ["my payment has not arrived", "the transfer is stuck", "my landlord never got the rent"],
    "login": ["I forgot my password", "the app locks me out", "my code is not accepted"],
    "fees": ["I was charged extra", "there is a fee on my statement", "the exchange cost too much"],
}


def made_up_questions() -> pd.DataFrame:
    rows = [
        ("".join(parts), label)
        for label, problems in PROBLEMS.items()
        for parts in product(OPENINGS, problems, ENDINGS)
    ]
    return pd.DataFrame(rows, columns=["text", "label"])


def clients_of(questions: pd.DataFrame, count: int = 12) -> list[list[dict[str, Any]]]:
    """Tokenize the questions, and deal them out so that each client has its own mix of labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rng = np.random.default_rng(0)
    clients: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    for label, (_, texts) in enumerate(questions.groupby("label")["text"]):
        owners = rng.choice(count, len(texts), p=rng.dirichlet(np.ones(count)))
        for owner, text in zip(owners, texts, strict=True):
            clients[owner].append({**tokenizer(text, truncation=True), "labels": label})
    return [rows for rows in clients if rows]


def lora_model(labels: int) -> peft.PeftModel:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=labels)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8))


if __name__ == "__main__":
    questions = pd.read_csv(sys.argv[1]) if sys.argv[1:] else made_up_questions()
    model = lora_model(questions["label"].nunique())
    run = manyarms.federate(model, clients_of(questions), rounds=10, clients_per_round=4, train={"epochs": 1})
    print(f"Test accuracy: {run.result['test_accuracy']:.1%}. The adapter is in {run.folder / 'adapter'}.")
