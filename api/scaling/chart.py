"""Throughput against devices on logarithmic axes, as SVG."""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Series = Sequence[tuple[int, float, float]]  # devices, examples a second, efficiency

_WIDTH, _HEIGHT = 460, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 430, 62, 294
_COLOURS = {"measured": "#d9730d", "simulated": "#2f5fd8", "ideal": "#a9b1c2"}


def chart(panels: Mapping[str, Mapping[str, Series]]) -> str:
    """A panel for each title, with a line for each kind of row."""
    width = _WIDTH * len(panels)
    parts = [
        f'<g transform="translate({k * _WIDTH})">{"".join(_panel(title, lines))}</g>'
        for k, (title, lines) in enumerate(panels.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" viewBox="0 0 {width} {_HEIGHT}" '
        f'font-family="system-ui, sans-serif" font-size="11"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>\n"
    )


def _panel(title: str, lines: Mapping[str, Series]) -> Iterator[str]:
    yield _text(12, 22, title, 'font-size="13" font-weight="bold"', "#1c2230")
    lines = {kind: points for kind, points in lines.items() if points}
    if not lines:
        yield _text(12, _TOP, "There is no plan for any of these device counts.")
        return
    counts = sorted({devices for points in lines.values() for devices, _, _ in points})
    first, speed, _ = max(lines.values(), key=len)[0]
    ideal = [(devices, speed * devices / first, 1.0) for devices in (counts[0], counts[-1])]
    ticks = _ticks([speed for points in (*lines.values(), ideal) for _, speed, _ in points])

    def x(devices: int) -> float:
        return round(
            _LEFT + 14 + (_RIGHT - _LEFT - 28) * math.log(devices / counts[0], counts[-1] / counts[0] + 1e-9), 1
        )

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log(speed / ticks[0], ticks[-1] / ticks[0]), 1)

    for tick in ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e4e7ee"/>'
        yield _text(_LEFT - 6, y(tick) + 4, _abridged(tick), 'text-anchor="end"')
    for devices in counts:
        yield _text(x(devices), _BOTTOM + 16, str(devices), 'text-anchor="middle"')
    yield _text(12, 46, "examples/s")
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, "devices (labels give the efficiency)", 'text-anchor="middle"')
    for k, (kind, points) in enumerate({"ideal": ideal, **lines}.items()):
        colour, dashes = _COLOURS[kind], "none" if kind == "measured" else "5 3"
        stroke = f'fill="none" stroke="{colour}" stroke-width="1.6" stroke-dasharray="{dashes}"'
        yield f'<polyline points="{" ".join(f"{x(n)},{y(speed)}" for n, speed, _ in points)}" {stroke}/>'
        yield f'<path d="M{150 + 95 * k} 42h20" {stroke}/>{_text(175 + 95 * k, 46, kind)}'
        for devices, speed, efficiency in points if kind != "ideal" else ():
            yield f'<circle class="{kind}" cx="{x(devices)}" cy="{y(speed)}" r="3.2" fill="{colour}"/>'
            beside = y(speed) + (16 if kind == "measured" else -8)
            yield _text(x(devices), beside, f"{efficiency:.0%}", 'text-anchor="middle" font-size="10"', colour)


def _text(x: float, y: float, text: str, attributes: str = "", colour: str = "#626c80") -> str:
    halo = 'stroke="#fff" stroke-width="3" paint-order="stroke"'  # so that a line does not cross it out
    return f'<text x="{x}" y="{y}" fill="{colour}" {halo} {attributes}>{escape(text)}</text>'


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers, from one below all the values to one above them."""
    margin = 1.1 * (max(values) / min(values)) ** 0.07  # room for the labels
    low, high = min(values) / margin, max(values) * margin
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high < 1000 * low else (1,))]
    return ticks[bisect(ticks, low) - 1 : bisect(ticks, high) + 1]


def _abridged(number: float) -> str:
    thousands = min(4, max(0, math.floor(math.log10(number)) // 3))
    return f"{number / 1000**thousands:g}{' kMGT'[thousands]}".strip()
