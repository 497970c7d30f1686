BEGIN TRANSACTION;
CREATE TABLE items (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, kind TEXT, tenant TEXT,
    is_open INTEGER, charged_bytes INTEGER, forget_at REAL, fields TEXT
);
INSERT INTO "items" VALUES(1,'file-1','File','us',0,100000,1801292000.0,'{"id": "file-1", "tenant": "us", "created_at": 1798700000, "forget_at": 1801292000, "size_bytes": 210, "filename": "nightly.jsonl", "purpose": "batch"}');
INSERT INTO "items" VALUES(2,'batch_1','Batch','us',1,100000,1801292001.0,'{"id": "batch_1", "tenant": "us", "created_at": 1798700000, "expires_at": 1798786400, "keep_s": 2592000, "endpoint": "/v1/completions", "input_file_id": "file-1", "completion_window": "24h", "metadata": {"job": "nightly"}, "status": "in_progress", "reached_at": {"in_progress": 1798700001}, "errors": [], "model": "chat", "total": 2, "completed": 1, "failed": 0, "done": "1", "output_bytes": 147, "error_bytes": 0, "plan_bytes": 85, "input_tokens": 1, "cached_tokens": 0, "output_tokens": 16, "lines_per_s": 0.0, "saved_at": 0.0, "is_raised": false, "trouble": ""}');
CREATE INDEX by_tenant ON items (tenant, charged_bytes);
CREATE INDEX by_age ON items (is_open, forget_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('items',3);
COMMIT;
PRAGMA user_version = 1;
