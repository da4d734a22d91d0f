"""transformers' and TRL's trainers follow stock's losses on SmolLM2."""

from copy import deepcopy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import tileops
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The interpreter would take minutes for each step of the whole model.
LAYERS, VOCABULARY = 2, 1024
SENTENCE = "the first time we had a new way to use it in our work and that was new for all"
TEXTS = [" " + " ".join(SENTENCE.split()[i % 5 :][: 6 + 3 * (i % 4)]) for i in range(16)]


@pytest.fixture(scope="module")
def smollm2(missing_toolchain):
    try:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        missing_toolchain(f"cannot download SmolLM2: {error}")


@pytest.fixture(scope="module")
def cut(smollm2):
    """Its first layers and its commonest tokens, which are all that the texts need."""
    model, tokenizer = deepcopy(smollm2[0]), smollm2[1]
    del model.model.layers[LAYERS:]
    model.config.num_hidden_layers = LAYERS
    model.resize_token_embeddings(VOCABULARY)
    return model, tokenizer


def settings(folder, **changes):
    return {
        "output_dir": folder,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 2e-4,
        "logging_steps": 1,
        "use_cpu": True,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        **changes,
    }


def logged(trainer, name="loss"):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def curve(model, tokenizer, folder, lora, ours, **changes):
    model = deepcopy(model)
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

    def collate(rows):
        batch = tokenizer.pad(rows, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    trainer = Trainer(
        patch(model, strict=True, fused_loss=True) if ours else model,
        TrainingArguments(**settings(folder, **changes)),
        collate,
        [tokenizer(text) for text in TEXTS],
    )
    trainer.train()
    return torch.stack([logged(trainer), logged(trainer, "grad_norm")])


def reached_kernels(calls, *ops):
    on_kernels = all(call.backend == "interpreter" and call.kernel != "reference" for call in calls)
    return on_kernels and {call.op for call in calls} >= {"rope_qk", "attention_backward", *ops}


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_on_the_whole_model(smollm2, tmp_path, lora):
    expected = curve(*smollm2, tmp_path, lora, ours=False)
    with tileops.use_backend("reference"):
        torch.testing.assert_close(
            curve(*smollm2, tmp_path, lora, True), expected, rtol=1e-3, atol=0
        )


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_on_kernels(cut, tmp_path, lora):
    expected = curve(*cut, tmp_path, lora, ours=False, bf16=True)
    with tileops.use_backend("interpreter"), record_calls() as calls:
        actual = curve(*cut, tmp_path, lora, ours=True, bf16=True)
    assert reached_kernels(calls, "linear_cross_entropy", "low_rank_gemm" if lora else "gated_mlp")
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_first_steps(cut, tmp_path, kind):
    import datasets
    import trl

    rows = {"text": TEXTS}
    if kind == "DPO":
        rows = {"prompt": TEXTS[::-1], "chosen": TEXTS, "rejected": TEXTS[1:] + TEXTS[:1]}

    def train(prepare, bf16):
        options = settings(tmp_path, max_steps=2, bf16=bf16, learning_rate=1e-5)
        trainer = getattr(trl, f"{kind}Trainer")(
            prepare(deepcopy(cut[0])),
            **({"ref_model": prepare(deepcopy(cut[0]))} if kind == "DPO" else {}),
            args=getattr(trl, f"{kind}Config")(**options),
            train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=cut[1],
        )
        trainer.train()
        return trainer

    expected = logged(train(lambda model: model, bf16=False))
    with tileops.use_backend("interpreter"), record_calls() as calls:
        ours = train(lambda model: patch(model, strict=True), bf16=True)
    assert reached_kernels(calls, "gated_mlp")
    torch.testing.assert_close(logged(ours), expected, rtol=0.03, atol=0)
    if kind == "DPO":
        assert logged(ours, "rewards/chosen")[0].abs() < 0.01
