"""What a verification comes to, in words."""

from control_plane.errors import HeadwayError, Infeasible
from control_plane.report.answer import budget_option, interval
from control_plane.report.formats import known, rate
from control_plane.tuning.result import VerifyResult


def verdict(result: VerifyResult) -> str:
    sla = f"the SLA '{result.setup.sla}'"
    if result.error:
        return f"the verification for {sla} ended with no verdict"
    return f"{sla} {'holds' if result.holds else 'does not hold'} at {rate(result.rate_rps)}"


def evidence(result: VerifyResult) -> str:
    if result.evidence == "proven":
        return "proven: the live requests show this at 95% confidence"
    fix = (
        f"about {budget_option(result.proof_budget_s)} would"
        if known(result.proof_budget_s)
        else "no budget would"
    )
    return f"estimated: the live requests do not settle this at 95% confidence; {fix}"


def goodput(result: VerifyResult) -> str:
    """Empty if the run said nothing of it."""
    return f"{interval(result.goodput_interval_rps)} requests/s" if any(result.goodput_interval_rps) else ""


def verify_failure(result: VerifyResult) -> HeadwayError | None:
    if result.error or result.holds:
        return result.error
    return Infeasible(f"{result.setup.model}: {verdict(result)}; tune it again, or send it less")
