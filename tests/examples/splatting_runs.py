"""What the splatting example's tests share."""

import torch

from examples.splatting import checkpoint


def save_now(trainer, path):
    with checkpoint.saving_to(path) as save:
        save(trainer)


def save_as_the_release_did(trainer, path):
    path.parent.mkdir(exist_ok=True)
    save_now(trainer, path)
    saved = torch.load(path)
    del saved["model"], saved["origin"], saved["as_in_0_1"], saved["settings"]["start"]
    torch.save(saved, path)
