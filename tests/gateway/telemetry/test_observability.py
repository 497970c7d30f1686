import http.server
import signal
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.clients import greedy

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "riders who come late"


def test_metrics_and_spans_tell_of_a_request_but_not_its_text(in_front):
    exports = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        with in_front({"tracing": {"endpoint": f"http://127.0.0.1:{collector.server_port}"}}) as gateway:
            body = {"model": "chat", "prompt": SECRET} | greedy(5)
            assert (
                gateway.request("/v1/completions", body, traceparent=f"00-{TRACE}-{PARENT}-01").status == 200
            )
            assert gateway.request("/v1/completions", body | {"stop": [""]}).status == 400
            labels = {"model": "chat", "sla": "patient", "tenant": "default"}
            for name in ("queue", "ttft", "tpot", "latency"):
                assert gateway.metric(f"headway_{name}_seconds_count", **labels) == 1
            assert gateway.metric("headway_attainment_ratio", **labels) == 1
            assert gateway.metric("headway_refusals_total", reason="invalid", **labels) == 1
            assert gateway.metric("headway_llm_kv_capacity_tokens", model="chat") > 0
            page = gateway.request("/metrics").body
            gateway.process.send_signal(signal.SIGTERM)
            assert gateway.process.wait() == 0
        collector.shutdown()

    spans = {
        span.name: span
        for export in exports
        for resource in ExportTraceServiceRequest.FromString(export).resource_spans
        for span in resource.scope_spans[0].spans
    }
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert spans["infer chat"].parent_span_id.hex() == PARENT
    assert spans["queue"].parent_span_id == spans["model"].parent_span_id == spans["infer chat"].span_id
    assert SECRET.encode() not in b"".join(exports) + page + gateway.log.encode()
