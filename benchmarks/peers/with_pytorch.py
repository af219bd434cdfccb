"""PyTorch in one process."""

import sys

import torch
from contender import chosen_workload, serve
from torch_models import Model, Tables, as_tensors, optimizers, tables_of, trainer

torch.set_num_threads(int(sys.argv[3]))
name, _, params, batches = chosen_workload()
model = Model(name, params, Tables(tables_of(params), name == "bags"))
serve(trainer(model, optimizers(name, model)), [as_tensors(batch) for batch in batches])
