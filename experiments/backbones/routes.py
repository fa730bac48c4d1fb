"""Ways to extract the default backbone's features, timed by turns against a plain loop.

python experiments/backbones/routes.py DATA
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel

import pyvil
from pyvil.data.pixel_batches import decode
from pyvil.models import load_backbone

NAME, BATCH = "facebook/dinov2-small", 8


def plain_loop(backbone):
    model = AutoModel.from_pretrained(NAME)

    def features(pixels):
        tokens = model((pixels - backbone.mean) / backbone.std).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    return features


def in_onnx_runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


def routes(example, folder):
    backbone = load_backbone(NAME).requires_grad_(False)
    half = copy.deepcopy(backbone)
    half.autocast = torch.bfloat16
    exported, quantised = folder / "fp32.onnx", folder / "int8.onnx"
    program = torch.onnx.export(backbone, (example,), input_names=["pixels"], verbose=False)
    del (proto := program.model_proto).graph.value_info[:]  # The quantiser infers its own.
    program.save(exported)
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    quantize_dynamic(proto, quantised, **options)
    return {
        "plain transformers loop, fp32": plain_loop(backbone),
        "pyvil, fp32": backbone,
        "pyvil, bf16": half,
        "torch.compile, fp32": torch.compile(backbone),
        "ONNX Runtime, fp32": in_onnx_runtime(exported),
        "ONNX Runtime, int8": in_onnx_runtime(quantised),
    }


@torch.no_grad()
def measure(batches, turns):
    with tempfile.TemporaryDirectory() as folder:
        candidates = routes(batches[0], Path(folder))
    rows, reference = [], None
    for route in candidates.values():
        route(batches[0])  # Compiles, and warms the caches.
    for _ in range(turns):
        seconds = {}
        for name, route in candidates.items():
            start = time.process_time()
            features = torch.cat([route(batch) for batch in batches])
            seconds[name] = time.process_time() - start
            reference = features if reference is None else reference
            rows.append(
                {
                    "route": name,
                    "images/s": len(features) / seconds[name],
                    "speed": next(iter(seconds.values())) / seconds[name],
                    "cosine": torch.cosine_similarity(features, reference).min().item(),
                }
            )
    summary = {"images/s": "median", "speed": ["median", "min", "max"], "cosine": "min"}
    return pd.DataFrame(rows).groupby("route", sort=False).agg(summary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=24, help=f"a multiple of {BATCH}")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    examples = pyvil.load_data(arguments.data).examples
    chosen = [examples[i] for i in np.linspace(0, len(examples) - 1, arguments.images, dtype=int)]
    pixels = [torch.from_numpy(batch).contiguous() / 255 for batch in decode(chosen, 224, BATCH)]
    print(measure(pixels, arguments.turns).round(4).to_string())
