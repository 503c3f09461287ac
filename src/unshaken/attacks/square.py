"""Random search that changes one square of each image at a time, and keeps what helps."""

import math
from bisect import bisect_left
from collections.abc import Iterable

from unshaken.attacks.best_point import BestPoint
from unshaken.threats import Region

FIRST_AREA = 0.8  # of the image
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # the paper's, as shares of a search


def shrinking_sides(region: Region, queries: int) -> list[int]:
    height, width = region.centre.shape[2:]
    areas = (FIRST_AREA / 2 ** bisect_left(HALVINGS, query / queries) for query in range(queries))
    return [round(math.sqrt(area * height * width)) for area in areas]


def search(best_point: BestPoint, region: Region, sides: Iterable[int]) -> None:
    """Make one query for each of `sides`, each starting from the best points so far."""
    propose = region.threat.geometry.square_proposal
    for side in sides:
        if best_point.broken.all():
            return
        best_point.query(propose(region, best_point.points, side))
