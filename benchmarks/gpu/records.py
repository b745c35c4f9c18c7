"""From measured kernel times to tuning records."""

import statistics
from collections import defaultdict

from benchmarks.gpu.results import Row
from harness.backends.cuda.problem import Tile


def _times_by_shape(rows: list[Row]) -> dict[str, dict[Tile, float]]:
    """A shape may recur with other epilogues. A tile that is wrong with any of them is left out."""
    times: dict[str, dict[Tile, list[float]]] = defaultdict(lambda: defaultdict(list))
    wrong = {(row["shape"], str(row["tile"])) for row in rows if not row["passed"]}
    for row in rows:
        if row["tile"] and (row["shape"], str(row["tile"])) not in wrong:
            times[row["shape"]][Tile(*row["tile"])] += [row["microseconds"]] * row["uses"]
    return {
        shape: {tile: statistics.mean(each) for tile, each in tiles.items()}
        for shape, tiles in times.items()
    }


def fastest_tiles(rows: list[Row]) -> dict[str, Tile]:
    return {shape: min(t, key=t.__getitem__) for shape, t in _times_by_shape(rows).items()}


def slowdowns_of_choices(rows: list[Row]) -> list[float]:
    """For each shape, the time of the tile that the pack's builds used over the fastest tile's."""
    chosen = {row["shape"]: Tile(*row["tile"]) for row in rows if row["tile"] and row["is_chosen"]}
    times = _times_by_shape(rows)
    return [
        times[shape][tile] / min(times[shape].values())
        for shape, tile in chosen.items()
        if tile in times.get(shape, ())
    ]
