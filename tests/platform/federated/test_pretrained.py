"""Hugging Face's models as they come. All but the example's are tiny and random, and need no download."""

import math
from unittest import mock

import pytest
import torch

import manyarms
from manyarms.federated.training import inputs, looped
from manyarms.federated.training.inputs import ModelInputs
from tests.support import ROOT

huggingface_hub, peft, transformers = map(pytest.importorskip, ["huggingface_hub", "peft", "transformers"])


def federate(model, clients, **keys):
    return manyarms.federate(model, clients, progress=False, **{"rounds": 6, "clients_per_round": 3} | keys)


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=12, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def counting(clients=4, rows=30):
    """Each row counts upwards from somewhere, so every token but the first can be predicted."""
    starts = torch.randint(12, (clients, rows), generator=torch.Generator().manual_seed(0)).tolist()
    return [
        [{"input_ids": [(start + i) % 12 for i in range(4 + start % 5)]} for start in own] for own in starts
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_causal_model_learns_the_next_token_and_keeps_its_tied_weights(dtype):
    run = federate(
        language_model().to(dtype), counting(), train={"optimizer": "adamw", "lr": 0.01, "epochs": 3}
    )
    assert run.result["test_accuracy"] > 0.95
    assert run.model.dtype == dtype
    assert run.model.lm_head.weight is run.model.transformer.wte.weight
    assert run.model(torch.tensor([[3, 4, 5]])).logits.argmax(dim=2).tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("collates", [False, True])
def test_the_perplexity_and_the_accuracy_are_those_of_each_row_alone(collates):
    def collator(rows):
        tokens = [torch.tensor(row["input_ids"]) for row in rows]
        labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}

    clients = [{"train": rows[:20], "test": rows[20:]} for rows in counting()]
    run = federate(
        language_model(), clients, rounds=1, train={"lr": 0.1}, collator=collator if collates else None
    )
    rows = [torch.tensor(row["input_ids"]) for client in clients for row in client["test"]]
    logits = torch.cat([run.model(row[None]).logits[0, :-1] for row in rows])
    following = torch.cat([row[1:] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, following).item()
    assert run.result["test_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert run.result["test_accuracy"] == pytest.approx(
        (logits.argmax(dim=1) == following).float().mean().item()
    )


@pytest.mark.slow
def test_the_lora_example_learns_and_its_adapter_loads_with_peft(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    import fedex_lora as example

    if not huggingface_hub.try_to_load_from_cache(example.MODEL, "model.safetensors"):
        pytest.skip(f"{example.MODEL} is not downloaded: run `make pretrained`")
    torch.manual_seed(0)
    model = example.lora_model(labels=4)
    clients = example.clients_of(example.made_up_questions())
    run = federate(model, clients, rounds=10, clients_per_round=4, train={"epochs": 1})
    assert run.result["test_accuracy"] > 0.8
    assert run.result["federated_weights"] == sum(
        each.numel() for each in model.parameters() if each.requires_grad
    )
    base = transformers.AutoModelForSequenceClassification.from_pretrained(example.MODEL, num_labels=4)
    loaded = peft.PeftModel.from_pretrained(base, run.folder / "adapter")
    tokens = torch.tensor([clients[0][0]["input_ids"]])
    torch.testing.assert_close(loaded(input_ids=tokens).logits, run.model(input_ids=tokens).logits)


@pytest.mark.parametrize("kind", ["causal", "classifier", "blind to padding"])
def test_running_a_batch_in_groups_of_similar_length_changes_no_result(monkeypatch, kind):
    config = transformers.GPT2Config(vocab_size=12, n_embd=16, n_layer=1, n_head=2, pad_token_id=11)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    clients = counting(2)
    if kind == "causal":
        model = transformers.GPT2LMHeadModel(config)
    else:
        clients = [
            [(torch.tensor(row["input_ids"]) % 11, row["input_ids"][0] % 2) for row in own] for own in clients
        ]
        model = transformers.GPT2ForSequenceClassification(config)
    if kind == "blind to padding":
        model = torch.nn.Sequential(torch.nn.EmbeddingBag(12, 2))
    keys = {"rounds": 1, "clients_per_round": 2, "train": {"lr": 0.1}}
    whole = federate(model, clients, **keys)
    monkeypatch.setattr(looped, "_LARGE_MODEL", 0)
    monkeypatch.setattr(inputs, "_COST_OF_A_PASS", 0)
    with mock.patch.object(
        ModelInputs, "by_length", autospec=True, side_effect=ModelInputs.by_length
    ) as split:
        grouped = federate(model, clients, **keys)
    assert split.called == (kind != "blind to padding")
    torch.testing.assert_close(grouped.model.state_dict(), whole.model.state_dict())
