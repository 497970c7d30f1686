"""Results survive the trip into their messages."""

import json
import math
from dataclasses import replace

from google.protobuf import message_factory

from control_plane.api.results import tune_fields, verify_fields
from control_plane.api.schema import SERVICE, write_response
from control_plane.errors import HeadwayError
from control_plane.report.documents import tune_document, verify_document
from control_plane.spec.prices import Pricing
from tests.support.results import tune_result, verify_result


def received(method, fields):
    event = message_factory.GetMessageClass(SERVICE.methods_by_name[method].output_type)
    return event.FromString(write_response(method, {"result": fields})).result


def test_a_tune_says_how_sure_it_is(tmp_path):
    def sent(**changes):
        result = replace(tune_result(tmp_path), config=None, **changes)
        return received("Tune", tune_fields(result, tune_document(result, Pricing())))

    proven = sent()
    assert (proven.evidence, proven.goodput_interval_rps, proven.limited_by) == (
        "proven",
        [200, 214],
        "model",
    )
    assert proven.previous_is_live and proven.previous_rps == json.loads(proven.json)["previous_rps"] > 0
    assert not (proven.HasField("proof_budget_s") or proven.HasField("last_tuned_rps"))

    shared = sent(evidence="estimated", proof_budget_s=600, last_tuned_rps=190, together_with=("chat",))
    assert (shared.proof_budget_s, shared.last_tuned_rps, shared.together_with) == (600, 190, ["chat"])


def test_a_verification_has_its_verdict_or_its_error(tmp_path):
    def sent(**changes):
        result = replace(verify_result(tmp_path), **changes)
        return received("Verify", verify_fields(result, verify_document(result)))

    held = sent(goodput_interval_rps=(200, math.inf))
    assert held.holds and held.rate_rps == held.sample.rate_rps == 200
    assert held.goodput_interval_rps == [200, math.inf]
    assert json.loads(held.json)["goodput_interval_rps"] == [200, None]

    crashed = sent(holds=False, sample=None, error=HeadwayError("Triton stopped"))
    assert (crashed.holds, crashed.error, crashed.HasField("sample")) == (False, "Triton stopped", False)
