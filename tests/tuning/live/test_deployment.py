from unittest import mock

from control_plane.triton.configs import copy_of, set_parameters
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.live.deployment import BorrowedDeployment
from tests.support.models import add_python_model


def test_a_borrowed_server_gets_its_config_back_whole_when_its_own_settings_were_tried_last(tmp_path):
    recorded = 'parameters { key: "tuned_goodput_rps" value { string_value: "75" } }'
    add_python_model(tmp_path, "sleeper", more=recorded)
    with TritonServer(tmp_path) as server:
        server.load("sleeper")
        before, job = server.config("sleeper"), mock.Mock(**{"request.load_timeout_s": 600})
        deployment = BorrowedDeployment(job, server.grpc_address)
        own = deployment.inspect("sleeper", 600).served["sleeper"]
        set_parameters(other := copy_of(own), max_in_flight=3)
        for config in (other, own):
            deployment.deploy({"sleeper": config}, None, 600)
        deployment.close()
        assert server.config("sleeper") == before
        server.stop(at_once=True)
