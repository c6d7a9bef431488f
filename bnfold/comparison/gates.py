"""Turns the figures of a comparison into its verdict."""

from dataclasses import replace

from bnfold.errors import InputError
from bnfold.options import CompareOptions
from bnfold.results import CompareResult, Gate, OutputCloseness
from bnfold.wording import listed, part_name


def gated(result: CompareResult, limits: CompareOptions, hint: str, first_not_finite: str | None) -> CompareResult:
    """`hint` says what to do about a failed gate."""
    if not result.ok:
        return result
    broken = [f"`{each.tensor}` has {each.problem}" for each in result.outputs if each.problem in ("NaN", "infinity")]
    gates, failures = [], []
    for flag, limit, shortfalls in (
        ("--min-snr", limits.min_snr, _under_snr),
        ("--min-agreement", limits.min_agreement, _under_agreement),
    ):
        if limit is not None:
            found = shortfalls(result.outputs, limit)
            gates.append(Gate(flag, limit, not found))
            failures += [f"{each}, under {flag} {limit:g}" for each in found]
    result = replace(result, gates=tuple(gates))
    if broken:
        where = f"; it first appears at `{first_not_finite}`" if first_not_finite else ""
        message = f"{listed(broken)} where the original has a finite number{where}"
        return replace(result, status="gate-failed" if failures else "mismatch", message=message)
    if failures:
        return replace(result, status="gate-failed", message=f"{listed(failures, '; ')}; {hint}")
    return result


def _under_snr(outputs: tuple[OutputCloseness, ...], limit: float) -> list[str]:
    """The worst first."""
    found = []
    for each in outputs:
        parts = [(part.snr_db, part_name(each.tensor, part.axis, part.start, part.stop)) for part in each.parts]
        short = [part for part in parts if part[0] < limit]
        if not short and each.snr_db < limit:
            short = [(each.snr_db, f"`{each.tensor}`")]
        found += [(snr_db, f"{name} has {each.problem or f'{snr_db:.2f} dB'}") for snr_db, name in short]
    return [words for _, words in sorted(found)]


def _under_agreement(outputs: tuple[OutputCloseness, ...], limit: float) -> list[str]:
    shares = {each.tensor: each.agreement for each in outputs if each.agreement is not None}
    if not shares:
        raise InputError("no output holds class scores, so --min-agreement can't apply; use --min-snr")
    return [f"`{name}` agrees on a share of {share:.4g}" for name, share in shares.items() if share < limit]
