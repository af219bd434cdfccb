"""Fine-tune an ONNX sentence encoder under a new head: python examples/fine_tune.py FOLDER [--devices 1 2]

FOLDER holds onnx/model.onnx and tokenizer.json, as this leaves them (pip install huggingface_hub 'tokenizers>=1'):

    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir FOLDER

The task is to tell a sentence's topic. The test sentences use words that training never sees.
"""

import argparse
from pathlib import Path

import numpy as np

import sparcel as sp

TOPICS = {
    "food": ["bread", "soup", "cheese", "rice", "salad", "pasta", "curry", "pancakes"],
    "sport": ["tennis", "football", "rowing", "boxing", "cricket", "golf", "hockey", "skiing"],
    "weather": ["rain", "snow", "fog", "thunder", "wind", "frost", "hail", "drizzle"],
}
FRAMES = ["We talked about {} all day.", "Nobody expected {} in June.", "Is there any news of {}?", "More {}, again."]


def embed(encoder, weights, batch):
    """The mean of each sentence's token vectors."""
    (hidden,) = encoder(weights, batch)
    mask = batch["attention_mask"][..., None].astype(np.float32)
    return (hidden * mask).sum(1) / mask.sum(1)


def fine_tune(graph, train, test, devices, epochs=3):
    """Each step's loss, and the accuracy on `test`."""
    encoder, weights = sp.as_function(graph)
    width = embed(encoder, weights, {name: column[:1] for name, column in train.items()}).shape[1]
    params = {"encoder": weights, "head": sp.init.zeros((width, len(TOPICS)))}

    def logits(p, batch):
        return embed(encoder, p["encoder"], batch) @ p["head"]

    def loss(p, batch):
        return np.mean(sp.nn.softmax_cross_entropy_with_integer_labels(logits(p, batch), batch["topic"]))

    optimizer = sp.optim.ByPath({"head": sp.optim.Adam(1e-2), "*": sp.optim.Adam(2e-5)})
    with sp.Trainer(loss, params, optimizer, devices=devices) as trainer:
        history = trainer.fit(train, batch_size=24, epochs=epochs)
        print(trainer.plan)
        return np.array(history.loss), np.mean(trainer.apply(logits, test).argmax(1) == test["topic"])


def sentences(tokenizer, part):
    rows = [
        (frame.format(word), k) for k, words in enumerate(TOPICS.values()) for word in words[part] for frame in FRAMES
    ]
    encoded = tokenizer.encode_batch([text for text, _ in rows])
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
        "topic": np.array([topic for _, topic in rows]),
    }


def main():
    from tokenizers import Padding, Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2], help="train once on each of these counts")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.padding = Padding()  # to the longest sentence
    tokenizer = tokenizer.compile()
    train, test = sentences(tokenizer, slice(6)), sentences(tokenizer, slice(6, None))
    graph, runs = sp.load(args.folder / "onnx" / "model.onnx"), []
    for devices in args.devices:
        losses, accuracy = fine_tune(graph, train, test, devices)
        print(f"{devices} device(s): losses {np.round(losses, 5)}, test accuracy {accuracy:.2f}\n")
        runs.append(losses)
    print(f"largest difference between the runs' losses: {np.ptp(runs, axis=0).max():.1e}")


if __name__ == "__main__":
    main()
