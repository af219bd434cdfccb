"""FBGEMM's table-batched embeddings, which are TorchRec's kernels, with the optimiser fused into the backward pass."""

import sys

import torch
from contender import chosen_workload, serve
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch_models import Model, as_tensors, optimizers, tables_of, trainer


class BatchedTables(torch.nn.Module):
    def __init__(self, tables, bags):
        super().__init__()
        specs = [(*table.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for table in tables]
        adam = {"optimizer": EmbOptimType.ADAM, "learning_rate": 0.01, "pooling_mode": tbe.PoolingMode.MEAN}
        adagrad = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.05, "eps": 1e-10}
        self.batched = tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **(adam if bags else adagrad))
        for weights, table in zip(self.batched.split_embedding_weights(), tables, strict=True):
            weights.copy_(torch.from_numpy(table))
        for slots in [] if bags else self.batched.split_optimizer_states():
            slots[0].fill_(0.1)

    def forward(self, features):
        return [self.batched(*features)]


def joined(features, batch):
    """All tables' ids in one array, made ahead of the timing, as TorchRec's loader would."""
    lengths = [torch.ones_like(ids) if offsets is None else offsets.diff() for ids, offsets in features]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return (torch.cat([ids for ids, _ in features]), offsets), batch


torch.set_num_threads(int(sys.argv[3]))
name, _, params, batches = chosen_workload()
model = Model(name, params, BatchedTables(tables_of(params), name == "bags"))
serve(trainer(model, optimizers(name, model)), [joined(*as_tensors(batch)) for batch in batches])
