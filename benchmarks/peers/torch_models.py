"""The workloads in PyTorch, with sparse gradients, around any way of looking rows up."""

from types import SimpleNamespace

import torch
from interactions import INTERACTIONS
from torch import nn
from torch.nn import functional

XP = SimpleNamespace(**vars(torch) | {"take": lambda x, ids, axis: x.index_select(axis, torch.from_numpy(ids))})
XP.unstack = lambda x, axis: x.unbind(axis)


def tables_of(params):
    return params.get("tables", [params.get("user"), params.get("item")])


def as_tensors(batch, part=slice(None)):
    """For each table its `(ids, offsets or None)`, and the other leaves, for some of the examples."""
    plain = {name: torch.from_numpy(leaf[part].copy()) for name, leaf in batch.items() if name != "bags"}
    if "bags" in batch:
        cut = [(ids, offsets[part.start : part.stop and part.stop + 1]) for ids, offsets in batch["bags"]]
        return [(torch.from_numpy(ids[o[0] : o[-1]]), torch.from_numpy(o - o[0])) for ids, o in cut], plain
    columns = plain["ids"].T if "ids" in plain else [plain[name] for name in ("user", "item") if name in plain]
    return [(column.contiguous(), None) for column in columns], plain


class Tables(nn.ModuleList):
    """Modules, since those are what DDP expects sparse gradients from."""

    def __init__(self, tables, bags):
        kind, options = (nn.EmbeddingBag, {"include_last_offset": True}) if bags else (nn.Embedding, {})
        super().__init__(kind.from_pretrained(torch.from_numpy(t), False, sparse=True, **options) for t in tables)

    def forward(self, features):
        return [
            table(ids) if offsets is None else table(ids, offsets)
            for table, (ids, offsets) in zip(self, features, strict=True)
        ]


class Model(nn.Module):
    """`tables(features)` gives a list of arrays, which joined hold each example's rows."""

    def __init__(self, name, params, tables):
        super().__init__()
        self.tables, self.interaction = tables, INTERACTIONS.get(name)
        self.width = self.interaction and params["tables"][0].shape[1]
        self.w, self.b = (nn.ParameterList(map(torch.from_numpy, params.get(key, ()))) for key in "wb")

    def forward(self, features, batch):
        rows = self.tables(features)
        if "rating" in batch:
            user, item = rows if len(rows) == 2 else rows[0].chunk(2, 1)
            return functional.mse_loss((user * item).sum(-1), batch["rating"])
        rows = self.interaction(XP, rows, self.width) if self.interaction else rows
        rows = [*rows, batch["numbers"]] if "numbers" in batch else rows
        h = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        for w, bias in zip(list(self.w)[:-1], list(self.b)[:-1], strict=True):
            h = torch.addmm(bias, h, w).relu_()
        logits = torch.addmm(self.b[-1], h, self.w[-1])
        if logits.shape[1] > 1:
            return functional.cross_entropy(logits, batch["clicked"])
        return functional.binary_cross_entropy_with_logits(logits[:, 0], batch["clicked"])


def optimizers(name, model):
    sparse = list(model.tables.parameters()) if isinstance(model.tables, Tables) else []
    dense = [*model.w, *model.b]
    if name == "bags":
        made = [sparse and torch.optim.SparseAdam(sparse, 0.01), torch.optim.Adam(dense, 0.01, fused=True)]
    else:
        settings = {"lr": 0.05, "initial_accumulator_value": 0.1}
        made = [
            sparse and torch.optim.Adagrad(sparse, **settings),
            dense and torch.optim.Adagrad(dense, fused=True, **settings),
        ]
    return [optimizer for optimizer in made if optimizer]


def trainer(model, optimizers):
    torch.sparse.check_sparse_tensor_invariants.disable()

    def run(batches):
        for batch in batches:
            loss = model(*batch)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    return run
