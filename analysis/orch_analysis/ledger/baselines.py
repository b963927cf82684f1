"""Expect: what each cell of a table by rank and step would hold if the job were healthy.

A baseline is a function from such a table to its expected values, so a source of another kind,
such as another session, is one more function. The ideal needs none: there a loss is zero.
"""

from collections.abc import Callable

import numpy as np

from orch_analysis.spans import Floats, Ints, Mask

Expect = Callable[[Floats], Floats]


def from_peers(healthy: Mask, roles: Ints) -> Expect:
    """Expect the median, in the same step, of the healthy ranks that have the same role."""

    def expect(table: Floats) -> Floats:
        expected = table.copy()
        for role in np.unique(roles[healthy]):
            expected[roles == role] = np.median(table[healthy & (roles == role)], axis=0)
        return expected

    return expect


def from_quicker_half(table: Floats) -> Floats:
    """Expect, in each step, the slowest of the quicker half of the ranks."""
    return np.broadcast_to(np.sort(table, axis=0)[(len(table) - 1) // 2], table.shape)


def from_steps(usual: Mask) -> Expect:
    """Expect the rank's own median over the steps that are marked as usual."""

    def expect(table: Floats) -> Floats:
        return np.broadcast_to(np.median(table[:, usual], axis=1, keepdims=True), table.shape)

    return expect
