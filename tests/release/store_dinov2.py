"""Writes tests/stored/v1/dinov2. Run it once, with the first release and transformers 5.0.

cd tests/stored/v1 && python ../../release/store_dinov2.py
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from helpers import write_tree

import pyvil

SMALL = {"image_size": 16, "steps": 30, "batch_size": 18, "feature_dim": 4, "validations": 1}

if __name__ == "__main__":
    out = Path("dinov2").resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        torch.manual_seed(0)
        config = transformers.Dinov2Config(
            hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4
        )
        config.initializer_range = 0.3
        transformers.Dinov2Model(config).save_pretrained("tiny")
        # PTG on the last block, so that sites and guides are named after DINOv2's weights too.
        options = {"backbone": "tiny", "finetune": "last", "refine_steps": 2, "lr": 3e-3}
        run = pyvil.train(write_tree(Path("data")), "erm+ptg", "sketch", **options, **SMALL)
        run.save(out)
    np.save("dinov2.npy", run.predict("images", draws=0).probs)
