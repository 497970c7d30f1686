"""The gRPC control plane, `headway.v1.ControlPlane`."""
