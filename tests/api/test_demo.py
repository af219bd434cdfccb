import re

import numpy as np
import pytest

import sparcel as sp
from sparcel import demo


def test_words_that_go_together_become_neighbours(tmp_path, capsys):
    rng, topics = np.random.default_rng(0), [[first + second for second in "abcdefgh"] for first in "uvwxyz"]
    sentences = [" ".join(rng.choice(topics[topic], 40)) for topic in rng.integers(len(topics), size=300)]
    (tmp_path / "text.txt").write_text(".\r\n".join(sentences), encoding="utf-16")
    demo.run(tmp_path / "text.txt")
    shown = capsys.readouterr().out
    assert "2 replicas" in shown
    assert float(re.search(r"from one device in \d+ steps: (\S+)", shown)[1]) < 1e-5
    found = re.findall(r"^ +([u-z])[a-h]: (.*)$", shown, re.MULTILINE)
    assert found and all(other[0] == topic for topic, others in found for other in others.split(", "))


def test_the_standard_library_has_enough_prose():
    words, text = demo.encode(demo.library_prose())
    assert len(text) > 100_000 and set(demo.FAVOURITES) <= set(words)


def test_too_short_a_text_is_refused():
    with pytest.raises(sp.SparcelError, match="2 distinct words"):
        demo.encode("too short")
