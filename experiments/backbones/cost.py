"""How many images a second each backbone embeds on one core, in fp32 and without decoding.

python experiments/backbones/cost.py BACKBONE...
"""

import sys
import time

import torch

from pyvil.models import load_backbone
from pyvil.models.backbones.acceleration import for_inference


@torch.no_grad()
def images_per_second(name):
    pixels = torch.rand(8, 3, 224, 224)
    backbone = for_inference(load_backbone(name, image_size=224).eval(), pixels[:1])
    backbone(pixels[:1])
    started = time.process_time()
    backbone(pixels)
    return len(pixels) / (time.process_time() - started)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("backbone,images/s")
    for name in sys.argv[1:]:
        print(f"{name},{images_per_second(name):.1f}")
