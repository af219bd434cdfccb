"""PyTorch's DistributedDataParallel over Gloo on loopback, with one thread in each process."""

import multiprocessing
import os
import sys
import tempfile

import torch
from contender import chosen_workload, serve
from torch import distributed
from torch_models import Model, Tables, as_tensors, optimizers, tables_of, trainer


def work(rank, count, store, requests, **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    name, _, params, batches = chosen_workload()
    model = Model(name, params, Tables(tables_of(params), name == "bags"))
    size = len(batches[0].get("rating", batches[0].get("clicked")))
    mine = slice(rank * size // count, (rank + 1) * size // count)
    if size % count:  # DDP averages the processes' gradients, so each must weigh its mean by its examples
        model.register_forward_hook(lambda _, inputs, loss: loss * ((mine.stop - mine.start) * count / size))
    train = trainer(
        torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=name in ("dense", "classes")),
        optimizers(name, model),
    )

    def run(batches):
        loss = torch.tensor(train(batches))
        distributed.all_reduce(loss)
        return loss.item() / count

    serve(run, [as_tensors(batch, mine) for batch in batches], requests, **options)
    distributed.destroy_process_group()


def follow(rank, count, store, queue):
    work(rank, count, store, iter(queue.get, None), report=lambda figure: None)


def relayed(queues):
    for line in sys.stdin:
        for queue in queues:
            queue.put(line)
        yield line
    for queue in queues:
        queue.put(None)


if __name__ == "__main__":
    context, count = multiprocessing.get_context("spawn"), int(sys.argv[3])
    queues = [context.Queue() for _ in range(1, count)]
    with tempfile.TemporaryDirectory() as folder:
        for rank, queue in enumerate(queues, 1):
            context.Process(target=follow, args=(rank, count, f"{folder}/store", queue), daemon=True).start()
        work(0, count, f"{folder}/store", relayed(queues))
