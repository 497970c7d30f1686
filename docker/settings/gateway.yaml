admin_key: env:HEADWAY_ADMIN_KEY
tenants:
  first: {key: "env:HEADWAY_KEY"}
metrics_access: metrics_port
redis: redis://valkey:6379
