"""One layer of attention, split by heads and by tokens.

torchrun --nproc-per-node 2 examples/parallel_attention.py
"""

import dataclasses

import numpy as np
import torch.distributed

from narrowgauge import AttentionBatch, Linear, SelfAttention, quantize
from narrowgauge.attention import Options, Projections, Rope
from narrowgauge.distributed import Group, Parallel


def main(group: Group) -> None:
    random = np.random.default_rng(0)
    qkv = quantize(random.standard_normal((384, 256), np.float32) / 16, "w4a16")
    output = quantize(random.standard_normal((256, 256), np.float32) / 16, "w4a16")
    x = random.standard_normal((43, 256), np.float32)
    lengths = [30, 13]

    options = Options(8, 32, key_value_heads=2, rope=Rope(32))
    projections = Projections([Linear(qkv)], Linear(output))
    expected = SelfAttention(options, projections)(AttentionBatch.uncached(lengths), x)

    by_heads = dataclasses.replace(options, parallel=Parallel(tensor=group))
    layer = SelfAttention(by_heads, Projections.sharded(by_heads, [qkv], output))
    y = layer(AttentionBatch.uncached(lengths), x)
    np.testing.assert_allclose(y, expected, atol=1e-4)

    by_tokens = dataclasses.replace(options, parallel=Parallel(context=group))
    batch = AttentionBatch.uncached(lengths, context_ranks=group)
    own_y = SelfAttention(by_tokens, projections)(batch, x[batch.own_rows])
    np.testing.assert_allclose(own_y, expected[batch.own_rows], atol=1e-4)
    print(f"rank {group.rank} matches one process")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    main(Group())
    torch.distributed.destroy_process_group()
