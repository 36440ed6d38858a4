"""Comparing a recipe's losses and gradients with those of TRL's trainer."""

import kit
import pytest
import torch
import transformers

TIGHT = kit.CHATML.replace("<|im_end|>\\n", "<|im_end|>")  # TRL would also train the newline after a reply
EXACT = ["--data.no-shuffle", "--optim.lr", 1e-3, "--optim.schedule", "constant", "--optim.clip", 0, "--data.val"]


def our_gradients(seen):
    def hook(event):
        if event.name == "post_training_step":
            seen.append({name: gradient.clone() for name, gradient in event.grads.items()})

    return hook


def peer_options(**changes):
    usual = {"output_dir": "trl", "per_device_train_batch_size": 4, "learning_rate": 1e-3, "max_steps": 2}
    usual |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1, "report_to": "none"}
    return usual | {"save_strategy": "no", "bf16": False, "use_cpu": True, "gradient_checkpointing": False} | changes


def assert_same_as(peer, ours, metrics, updates=1):
    """Our step's gradient is that of its last update, and its loss the mean over them."""
    theirs = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **others):
            theirs.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    peer.add_callback(Watch())
    peer.train()
    assert len(ours) == 2 and len(theirs) == 2 * updates
    for mine, expected in zip(ours, theirs[updates - 1 :: updates], strict=True):
        scale = max(gradient.abs().max() for gradient in expected.values())
        assert scale > 1e-3
        torch.testing.assert_close(mine, expected, rtol=1e-3, atol=5e-4 * scale)
    for our_name, their_name in metrics.items():
        logged = torch.tensor([line[their_name] for line in peer.state.log_history if "loss" in line])
        expected = logged.view(2, updates).mean(1).tolist()
        assert list(kit.curve("run", f"train/{our_name}").values()) == pytest.approx(expected, rel=2e-3, abs=2e-4)
