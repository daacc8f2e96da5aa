"""A link's all-reduce time and bus bandwidth, by size."""

import numpy as np
import plotly.graph_objects as go

from dplab.costs.link import Link, bus_factor
from dplab.units import format_bytes
from dplab.view.charts import style


def link_chart(link: Link) -> go.Figure:
    measured = bool(link.curve) and not link.within
    ranks = link.curve_ranks if measured else 8 * link.ranks_per_node
    sizes = np.array([size for size, _ in link.curve]) if measured else 2.0 ** np.arange(8, 31)
    times = link.times_ms("all_reduce", sizes, ranks)
    common = {
        "x": sizes,
        "mode": "lines+markers" if measured else "lines",
        "text": [format_bytes(size) for size in sizes.tolist()],
        "showlegend": False,
    }
    bandwidth = sizes * bus_factor("all_reduce", ranks) / times / 1e6
    ticks = 2.0 ** np.arange(0, 41, 5)
    size_axis = {"type": "log", "tickvals": ticks, "ticktext": [format_bytes(tick) for tick in ticks]}
    source = link.source if measured else f"predicted for {ranks} ranks" + (link.source and f", from {link.source}")
    return go.Figure(
        [
            go.Scatter(y=times, line_color=style.BLUE, hovertemplate="%{text}: %{y:.3g} ms<extra></extra>", **common),
            go.Scatter(
                y=bandwidth,
                line_color=style.ORANGE,
                hovertemplate="%{text}: %{y:.3g} GB/s<extra></extra>",
                xaxis="x2",
                yaxis="y2",
                **common,
            ),
        ],
        style.headed(
            style.heading(f"All-reduce over {link}", "", source),
            height=320,
            xaxis=style.axis("size", domain=[0, 0.45], **size_axis),
            yaxis=style.axis("latency (ms)", type="log", dtick=1),
            xaxis2=style.axis("size", domain=[0.55, 1], anchor="y2", **size_axis),
            yaxis2=style.axis("bus bandwidth (GB/s)", anchor="x2", rangemode="tozero"),
        ),
    )
