"""What te.optimize did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """Printing it gives a table."""

    groups: int = 0
    # The pointwise nodes that became ours, or went because they did nothing.
    replaced: int = 0
    # For one call, with the sizes of the example inputs.
    bytes_saved: int = 0
    # The number of pointwise nodes left alone, by op and reason.
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __str__(self) -> str:
        rows = [
            ("pointwise nodes", f"{self.replaced + self.skipped.total():,}", ""),
            ("  replaced", f"{self.replaced:,}", ""),
            ("groups fused", f"{self.groups:,}", ""),
            ("bytes of memory traffic saved", f"{self.bytes_saved:,}", "in each call"),
        ]
        rows += [
            (f"skipped {op}", f"{count:,}", reason)
            for (op, reason), count in self.skipped.most_common()
        ]
        labels, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{a:{labels}}  {b:>{counts}}  {c}".rstrip() for a, b, c in rows)
