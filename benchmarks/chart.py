"""The chart in docs/performance.md."""

from benchmarks.rows import US

_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#181c22}.title{font-weight:600}"
    ".bar{fill:#b4bbc6}.us{fill:#14917a}"
)


def draw(results):
    """A panel of bars for each (title, rates by contender), each on its own scale."""
    parts, y = [], 8
    for title, rates in results:
        y += 22
        parts.append(f'<text class="title" x="16" y="{y}">{title}, a second</text>')
        for name, rate in rates.items():
            y += 21
            width = max(1, round(440 * rate / max(rates.values())))
            parts += [
                f'<text x="150" y="{y}" text-anchor="end">{name}</text>',
                f'<rect class="{"us" if name == US else "bar"}" x="160" y="{y - 12}" '
                f'width="{width}" height="15" rx="2"/>',
                f'<text x="{168 + width}" y="{y}">{float(f"{rate:.3g}"):,.0f}</text>',
            ]
        y += 12
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 8}">'
    paper = '<rect width="100%" height="100%" rx="8" fill="#fff"/>'
    return "\n".join([head, f"<style>{_STYLE}</style>", paper, *parts, "</svg>\n"])
