"""Run this scheduler, Nomad and Kubernetes on the same work, in turns; print medians, draw a chart.

Nomad's and Kubernetes' programs must be on PATH. `make bench` puts them there.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import harness

SCRIPTS = {
    "serviced-sched": "throughput.py",
    "Nomad": "nomad_bench.py",
    "Kubernetes": "kube_bench.py",
}
MEASURES = {
    "placements_per_s": "Committed placements a second (more is better)",
    "single_p50_ms": "One more instance, median in ms (less is better)",
    "peak_mib": "Peak memory of all servers, MiB (less is better)",
}
_LEFT, _WIDTH, _BAR, _ROW = 130, 440, 18, 26
_STYLE = (
    "text{font:14px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}"
    "rect{fill:#8c959f}rect.own{fill:#0969da}rect.page{fill:#fff}"
)

Figures = dict[str, dict[str, float]]  # by scheduler, then by measure


def run(script: str, options: list[str]) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name(script)), *options]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if ended.returncode:
        sys.exit(f"{script} failed")
    print(ended.stdout, end="", flush=True)
    result: dict[str, Any] = json.loads(ended.stdout)
    return result | {"peak_mib": sum(result["peak_rss_mib"].values())}


def chart(figures: Figures, caption: str) -> str:
    parts, y = [], 8
    for measure, title in MEASURES.items():
        y += _ROW
        parts.append(f'<text class="title" x="12" y="{y - 6}">{title}</text>')
        most = max(own[measure] for own in figures.values())
        for place, (name, own) in enumerate(figures.items()):
            width, kind = max(1, round(_WIDTH * own[measure] / most)), "peer" if place else "own"
            parts += (
                f'<text x="12" y="{y + 18}">{name}</text>',
                f'<rect class="{kind}" x="{_LEFT}" y="{y + 4}" width="{width}" height="{_BAR}"/>',
                f'<text x="{_LEFT + width + 8}" y="{y + 18}">{own[measure]:,g}</text>',
            )
            y += _ROW
        y += 12
    size = f'width="{_LEFT + _WIDTH + 80}" height="{y + 30}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{caption}</title><style>{_STYLE}</style>",
            f'<rect class="page" {size} rx="6"/>',
            *parts,
            f'<text x="12" y="{y + 16}">{caption}</text>',
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--rounds", type=harness.positive, default=3)
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    options = [f"--{n}={getattr(args, n)}" for n in ("hosts", "services", "replicas", "timeout")]
    rounds = [{name: run(s, options) for name, s in SCRIPTS.items()} for _ in range(args.rounds)]
    figures = {
        name: {measure: median(each[name][measure] for each in rounds) for measure in MEASURES}
        for name in SCRIPTS
    }
    own, *peers = (each["placements_per_s"] for each in figures.values())
    print(json.dumps({"medians": figures, "times_the_faster_peer": round(own / max(peers), 1)}))
    if args.chart:
        work = f"{args.hosts:,} hosts, {args.services:,} services of {args.replicas:,} instances"
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        args.chart.write_text(chart(figures, f"{work}; medians of {args.rounds} runs"))


if __name__ == "__main__":
    main()
