"""`sparcel demo`: skip-gram word vectors with negative sampling, on two actors."""

import re
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import sparcel as sp

WIDTH, WINDOW, NEGATIVES, BATCH, STEPS, COMPARED_STEPS = 64, 4, 5, 4096, 1500, 10
MOST_WORDS, MOST_BYTES = 20_000, 1 << 26
FAVOURITES = ("file", "error", "integer", "thread", "socket", "directory", "string", "seconds")


def loss(p: Any, batch: Any) -> Any:
    word = p["word"][batch["word"]]
    scores = (word[:, None] * p["context"][batch["contexts"]]).sum(-1)  # the true context first, then the noise
    return np.logaddexp(0, scores * np.array([-1] + [1] * NEGATIVES, np.float32)).sum()


def library_prose() -> str:
    """The docstrings and comments of the installed standard library."""
    root, skipped = Path(sysconfig.get_path("stdlib")), {"site-packages", "test", "tests", "encodings", "pydoc_data"}
    paths = sorted(path for top in root.iterdir() if top.name not in skipped for path in (top, *top.rglob("*.py")))
    sources = (path.read_text("utf-8", "replace") for path in paths if path.suffix == ".py" and path.is_file())
    return " ".join(found for source in sources for found in re.findall(r'(?s)""".*?"""|# [^\n]*', source))


def encode(text: str) -> tuple[list[str], np.ndarray]:
    """The words by falling frequency, and the text as their numbers."""
    tokens = re.findall(r"[^\W\d_]{2,}", text.lower())
    counts = Counter(tokens)
    fewest = 5 if len(tokens) > 50_000 else 1
    words = [word for word, count in counts.most_common(MOST_WORDS) if count >= fewest]
    if len(words) < 2 * NEGATIVES:
        raise sp.SparcelError(f"the text has {len(words)} distinct words, and the demo needs at least {2 * NEGATIVES}")
    number = {word: k for k, word in enumerate(words)}
    return words, np.array([number[token] for token in tokens if token in number])


def batches(text: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    rng, frequency = np.random.default_rng(0), np.bincount(text) / len(text)
    keep = np.sqrt(max(3e-4, frequency.min()) / frequency)  # common words say little about their neighbours
    text = np.concatenate([text[rng.random(len(text)) < keep[text]] for _ in range(4)])
    noise = rng.choice(len(frequency), 1 << 20, p=frequency**0.75 / (frequency**0.75).sum())
    offsets = np.delete(np.arange(-WINDOW, WINDOW + 1), WINDOW)
    while True:
        places = rng.integers(len(text), size=BATCH)
        contexts = noise[rng.integers(len(noise), size=(BATCH, 1 + NEGATIVES))]
        contexts[:, 0] = text[(places + rng.choice(offsets, BATCH)) % len(text)]
        yield {"word": text[places], "contexts": contexts}


def run(text_file: Path | None) -> None:
    if text_file:
        with open(text_file, "rb") as file:
            head = file.read(MOST_BYTES)
        prose = head.decode("utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    words, text = encode(prose if text_file else library_prose())
    print(f"{len(text):,} words of text, {len(words):,} distinct; training on 2 actors")
    params = {name: sp.init.normal((len(words), WIDTH), std=0.05) for name in ("word", "context")}
    optimizer, steps = sp.optim.Adagrad(0.1), min(STEPS, max(4 * COMPARED_STEPS, 20 * len(text) // BATCH))
    with sp.Trainer(loss, params, optimizer) as alone:
        expected = np.array(list(alone.run(islice(batches(text), COMPARED_STEPS))))
    with sp.Trainer(loss, params, optimizer, devices=2, strategy=sp.Strategy(replicas=2)) as trainer:
        source = batches(text)
        first = np.array(list(trainer.run(islice(source, COMPARED_STEPS))))
        print(f"\n{trainer.plan}\n")
        start = time.perf_counter()
        history = trainer.fit(lambda epoch: islice(source, steps))
        seconds = time.perf_counter() - start
        vectors = np.asarray(trainer.params["word"])
    print(f"\nSpeed: {steps * BATCH / seconds:,.0f} word pairs a second, {1e3 * seconds / steps:.1f} ms a step")
    print(f"Loss for each pair: from {first[0] / BATCH:.2f} to {history.loss[-1] / BATCH:.2f}")
    difference = np.abs(first / expected - 1).max()
    print(f"Largest relative difference from one device in {COMPARED_STEPS} steps: {difference:.1e}")
    print("\nNearest neighbours:")
    vectors -= vectors.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    common = words[:3000]
    for word in words[len(common) // 50 :][: len(FAVOURITES)] if text_file else filter(common.__contains__, FAVOURITES):
        nearest = np.argsort(-(vectors[: len(common)] @ vectors[words.index(word)]))[1:7]
        print(f"  {word:>12}: {', '.join(words[k] for k in nearest)}")
