"""`tuner: auto` beside the best fixed optimiser and rate in hindsight, on three pretrained models.

The models are cut down to fit a CPU: the frozen lower layers run once, and the clients hold their outputs.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import manyarms
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
CLIENTS = 30
TOKENS = 16
VOCABULARY = 1000
RATES = {
    "lora": {"sgd": (0.1, 0.3, 1), "adamw": (0.003, 0.01, 0.03)},
    "causal": {"sgd": (0.3, 1, 3), "adamw": (0.001, 0.003, 0.01)},
    "head": {"sgd": (0.3, 1, 3, 10), "adamw": (0.01, 0.03, 0.1, 0.3)},
}
RUN = {"rounds": 20, "clients_per_round": 5, "evaluation": {"every": 20}, "progress": False}

cached = joblib.Memory(Path(tempfile.gettempdir(), "manyarms-benchmarks"), verbose=0).cache


class TopOfMiniLM(nn.Module):
    """The last layer, for the first token alone, and a new head."""

    def __init__(self, layer: Any, classes: int) -> None:
        super().__init__()
        self.layer = with_lora(layer, ["query", "value"])
        self.head = nn.Linear(384, classes)

    def forward(self, hidden: Tensor, real: Tensor) -> Tensor:
        attention = self.layer.attention
        parts = (
            attention.self.query(hidden[:, :1]),
            attention.self.key(hidden),
            attention.self.value(hidden),
        )
        heads = [part.unflatten(2, (12, 32)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, attn_mask=real.bool()[:, None, None])
        return self.head(self.layer.feed_forward_chunk(attention.output(mixed.flatten(1), hidden[:, 0])))


class TopOfGPT2(nn.Module):
    """The last block's perceptron, and the frozen head for the commonest tokens."""

    def __init__(self, block: Any, norm: nn.Module, embeddings: Tensor) -> None:
        super().__init__()
        self.mlp = with_lora(nn.Sequential(block.ln_2, block.mlp), ["c_fc", "c_proj"], fan_in_fan_out=True)
        self.norm = norm.requires_grad_(False)
        self.embeddings = nn.Parameter(embeddings, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden + self.mlp(hidden)) @ self.embeddings.T


def with_lora(module: nn.Module, targets: list[str], **options: Any) -> Any:
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=targets, **options), module)


@cached
@torch.no_grad()
def banking(data: Path, intents: range, rows: int) -> tuple[Any, ...]:
    """MiniLM's last layer; and the questions' inputs to it, their masks, embeddings and intents."""
    import transformers

    table = pd.read_csv(data / "text/banking77.csv.gz")
    table["intent"] = table["label"].factorize(sort=True)[0] - intents.start
    table = table[table["intent"].between(0, len(intents) - 1)].groupby("intent").head(rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    body = transformers.AutoModel.from_pretrained(MINILM)
    tokens = tokenizer(
        list(table["text"]), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    real = tokens["attention_mask"]
    batches = zip(tokens["input_ids"].split(128), real.split(128), strict=True)
    inputs: list[Tensor] = []
    with body.encoder.layer[-1].register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        top = torch.cat([body(*batch).last_hidden_state for batch in batches])
    embeddings = (top * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
    labels = torch.tensor(table["intent"].to_numpy())
    return body.encoder.layer[-1], torch.cat(inputs), real, embeddings, labels


@cached
@torch.no_grad()
def play(data: Path) -> tuple[Any, ...]:
    """The parts of `TopOfGPT2`; and for each of the main speakers, its inputs and the next tokens."""
    import transformers

    speeches: dict[str, str] = {}
    for speech in (data / "federated/tinyshakespeare.txt").read_text().split("\n\n"):
        speaker, _, lines = speech.partition(":\n")
        speeches[speaker] = f"{speeches.get(speaker, '')}{lines}\n"
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    body = transformers.AutoModel.from_pretrained(GPT2)
    texts = sorted(speeches.values(), key=len)[-CLIENTS:]
    windows = [torch.tensor(tokenizer(text[:2000])["input_ids"][:264]).view(-1, 33) for text in texts]
    common = [token for token, _ in Counter(torch.cat(windows).flatten().tolist()).most_common(VOCABULARY)]
    numbers = torch.full((len(tokenizer),), -1).index_put((torch.tensor(common),), torch.arange(VOCABULARY))
    inputs: list[Tensor] = []
    with body.h[-1].ln_2.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        for each in windows:
            body(each[:, :-1])
    pairs = zip(inputs, (numbers[each[:, 1:]] for each in windows), strict=True)
    return (body.h[-1], body.ln_f, body.wte.weight[common]), [(x[y >= 0], y[y >= 0]) for x, y in pairs]


def dealt(columns: tuple[Tensor, ...], seed: int) -> list[tuple[Tensor, ...]]:
    """Share out each class, which is the last column, in Dirichlet proportions."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(CLIENTS, 0.3), int(columns[-1].max()) + 1)
    owners = torch.tensor([rng.choice(CLIENTS, p=shares[label]) for label in columns[-1]])
    return [tuple(column[owners == client] for column in columns) for client in owners.unique()]


def task_of(name: str, data: Path, seed: int) -> tuple[nn.Module, list[Any]]:
    """The model and the clients."""
    torch.manual_seed(seed)
    if name == "lora":
        layer, hidden, real, _, labels = banking(data, range(30), 80)
        return TopOfMiniLM(layer, 30), dealt((hidden, real, labels), seed)
    if name == "head":
        *_, embeddings, labels = banking(data, range(30, 77), 60)
        return nn.Linear(384, 47), dealt((embeddings, labels), seed)
    parts, clients = play(data)
    return TopOfGPT2(*parts), clients


def result_of(name: str, data: Path, seed: int, train: dict[str, Any], **keys: Any) -> dict[str, Any]:
    train = {"epochs": 1, "batch_size": 32 if name == "causal" else 16} | train
    with tempfile.TemporaryDirectory() as out:
        return manyarms.federate(
            *task_of(name, data, seed), train=train, seed=seed, out=out, **RUN | keys
        ).result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="holds text/ and federated/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("tasks", nargs="*", default=list(RATES))
    arguments = parser.parse_args()
    for task in arguments.tasks:
        methods = {"auto": ("auto", {}), "auto with adamw": ("auto", {"optimizer": "adamw"})}
        for optimizer, rates in RATES[task].items():
            methods |= {f"{optimizer} at {lr}": ("fedex", {"optimizer": optimizer, "lr": lr}) for lr in rates}
        rows = []
        for label, (tuner, train) in methods.items():
            results = [
                result_of(task, arguments.data, seed, train, tuner=tuner) for seed in range(arguments.seeds)
            ]
            values = [100 * result["test_accuracy"] for result in results]
            rows.append([label, f"{statistics.fmean(values):.1f}", f"{min(values):.1f}"])
        print_table(
            f"{task}: test accuracy over {arguments.seeds} seeds, %", ["method", "mean", "worst"], rows
        )


if __name__ == "__main__":
    with limited_threads(1):
        main()
