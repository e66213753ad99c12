"""The manual's routes into Trainer, accelerate and Lightning, with LoRA, padded batches and gradient checkpointing.

They run where those packages are installed: `pip install '.[trainers]'`.
"""

import copy

import pytest
import torch
import transformers

import millihenry
from tests.support import DEVICE
from tests.test_models import tiny_llama

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

ROWS = [{"input_ids": [1 + (7 * n + 3 * k) % 42 for k in range(length)]} for n, length in enumerate([5, 3, 4, 7, 6, 2])]


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}


def batches():
    return torch.utils.data.DataLoader(ROWS, 2, collate_fn=padded)


def with_trainer(model, compile, folder, precision):
    if compile:
        model.compile(backend="millihenry")
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        gradient_checkpointing=True,
        bf16=precision == "bf16",
        use_cpu=DEVICE.type == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, padded, ROWS, ROWS[:2])
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    restored = peft.load_peft_weights(str(folder / "checkpoint-3"), DEVICE.type)
    torch.testing.assert_close(restored, peft.get_peft_model_state_dict(model))


def with_accelerate(model, compile, folder, precision):
    if compile:
        model.compile(backend="millihenry")
    accelerator = accelerate.Accelerator(mixed_precision=precision)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5), batches())
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(model, compile, folder, precision):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    if compile:
        model.compile(backend="millihenry")
    settings = {"max_epochs": 1, "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}
    precision = "bf16-mixed" if precision == "bf16" else "32-true"
    lightning.Trainer(default_root_dir=folder, precision=precision, **settings).fit(Task(), batches())


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_training_moves_the_weights_as_eager_does(train, precision, tmp_path):
    base = tiny_llama(use_cache=False, pad_token_id=0)
    base.gradient_checkpointing_enable()
    start = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)).train()

    def steps(compile):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        train(model := copy.deepcopy(start), compile, tmp_path / str(compile), precision)
        return torch.cat([(a.cpu() - b).flatten() for a, b in zip(model.parameters(), start.parameters(), strict=True)])

    torch.compiler.reset()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True), millihenry.observe() as report:
        got = steps(compile=True)
    want = steps(compile=False)
    assert (got - want).norm() < (4 * 2**-7 if precision == "bf16" else 1e-4) * want.norm()
    # The checkpointed layer itself was compiled, and not only what surrounds it.
    assert any("silu_backward" in kernel.name for kernel in report.kernels) and not report.fallbacks
