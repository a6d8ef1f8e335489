"""Results as an SVG: a panel of bars for each of the main rows."""

from benchmarks.suite.field import CONTENDERS, family
from benchmarks.suite.rows import ROWS, best, is_limit

# A column for each contest: a save, and under it a load.
_PANELS = {"disk": ("save", "cold"), "tmpfs": ("save", "into"), "small": ("save", "warm")}

# Middle tones on no background, which read on a light page and on a dark one.
_TEXT, _PEER, _OURS = "#7a828c", "#8b949e", "#2f81f7"
_NAMES, _PANEL, _BAR, _LINE, _TITLE = 142, 230, 165, 18, 34


def svg(results):
    """Returns None if the results hold none of these rows."""
    rows = {(row.contest, row.figure): row for row in ROWS}
    columns = [
        [(rows[contest, it].title, rows[contest, it].found_in(results)) for it in figures]
        for contest, figures in _PANELS.items()
        if results["contests"].get(contest)
    ]
    if not columns:
        return None
    present = {family(name) for column in columns for _, found in column for name in found}
    families = [it for it in dict.fromkeys(map(family, CONTENDERS)) if it in present - {"raw"}]
    panel_height = _TITLE + _LINE * len(families)
    shapes = []
    for down, panels in enumerate(zip(*columns, strict=True)):
        top = down * panel_height + _TITLE
        for line, name in enumerate(families):
            y = top + line * _LINE + 10
            shapes.append(_text(_NAMES - 10, y, name, f'text-anchor="end" {_emphasis(name)}'))
        for across, (title, found) in enumerate(panels):
            shapes += _panel(_NAMES + across * _PANEL, top, title, found, families)
    width, height = _NAMES + max(len(columns), 3) * _PANEL, 2 * panel_height + 30
    note = "Median seconds at each tool's best settings; lines span the runs. Dashed: raw I/O."
    shapes.append(_text(_NAMES, height - 8, note, 'font-size="11"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="12" fill="{_TEXT}">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _panel(left, top, title, found, families):
    yield _text(left, top - 10, title, 'font-weight="bold"')
    per_second = _BAR / max(max(timing.seconds) for timing in found.values())
    if limit := best(found, is_limit):
        x = left + found[limit].median * per_second
        yield _line(f"M{x:.1f} {top - 4}v{_LINE * len(families) + 2}", 'stroke-dasharray="3 2"')
    for line, name in enumerate(families):
        if not (setting := best(found, lambda it, name=name: family(it) == name)):
            continue
        timing, y = found[setting], top + line * _LINE
        least, most = (left + end(timing.seconds) * per_second for end in (min, max))
        paint = f'fill="{_OURS}"' if name == "shardstate" else f'fill="{_PEER}" opacity="0.5"'
        length = max(timing.median * per_second, 1)
        yield f'<rect x="{left}" y="{y}" width="{length:.1f}" height="12" {paint}/>'
        yield _line(f"M{least:.1f} {y + 6}H{most:.1f}")
        yield _text(most + 6, y + 10, f"{timing.median:.2f}", _emphasis(name))


def _emphasis(name):
    return f'font-weight="bold" fill="{_OURS}"' if name == "shardstate" else ""


def _text(x, y, text, style):
    return f'<text x="{x:.1f}" y="{y}" {style}>{text}</text>'


def _line(path, style=""):
    return f'<path d="{path}" stroke="{_TEXT}" {style}/>'
