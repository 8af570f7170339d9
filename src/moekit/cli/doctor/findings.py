"""What the doctor learns of one backend or transport."""

import statistics
from dataclasses import dataclass, field
from typing import Self

PASSED, FAILED, DECLINED = "passed", "failed", "declined"
AVAILABLE = "available"  # and not tried


@dataclass
class Finding:
    """An outcome is one of the words above. After "failed" and "declined" comes ": " and why."""

    outcome: str
    cases: dict[str, str] = field(default_factory=dict)  # each one's own outcome
    # A transport's round trip, by case and then by tokens a rank.
    microseconds: dict[str, dict[int, float]] = field(default_factory=dict)

    @classmethod
    def of_cases(cls, cases: dict[str, str]) -> Self:
        if failed := named(FAILED, cases):
            return cls(f"{FAILED}: {len(failed)} of {len(cases)} cases", cases)
        return cls(PASSED if named(PASSED, cases) else statistics.mode(cases.values()), cases)


def named(outcome: str, cases: dict[str, str]) -> list[str]:
    return [name for name, found in cases.items() if found.startswith(outcome)]


def failure(error: Exception) -> str:
    return f"{FAILED}: {type(error).__name__}: {' '.join(str(error).split())}"
