INSERT INTO jobs (id, tenant, status, stage, progress, attempts, created_at, started_at, finished_at, spec, verification,
  request, build, cached, needs, idempotency_key) VALUES
  ('aaaaaaaaaaaaaaaa', 'default', 'succeeded', 'done', 1, 1, '2026-01-05 10:00:00.000000', '2026-01-05 10:00:01.000000', '2026-01-05 10:00:09.000000',
   '{"target": "x86-64-v2", "name": "model"}', '{"status": "passed"}', 'first', 'build', false, '{}', 'key'),
  ('bbbbbbbbbbbbbbbb', 'default', 'queued', NULL, 0, 0, '2026-01-05 10:00:02.000000', NULL, NULL,
   '{"target": "x86-64-v2", "name": "model"}', NULL, 'second', NULL, false, '{}', NULL);
INSERT INTO job_files (job_id, role, name, sha256, size) VALUES
  ('aaaaaaaaaaaaaaaa', 'model', 'model.onnx', '9372c470eeadd5ecd9c3c74c2b3cb633f8e2f2fad799250a0f70d652b6b825e4', 5),
  ('aaaaaaaaaaaaaaaa', 'artifact', 'libmodel.so', 'b718f1354f7247312eca086d9a024afe5fa717ddea5adeddd6f12bcf945b2e8c', 7),
  ('bbbbbbbbbbbbbbbb', 'model', 'model.onnx', '9372c470eeadd5ecd9c3c74c2b3cb633f8e2f2fad799250a0f70d652b6b825e4', 5);
INSERT INTO job_labels (job_id, key, value, tenant, created_at) VALUES ('aaaaaaaaaaaaaaaa', 'team', 'search', 'default', '2026-01-05 10:00:00.000000');
INSERT INTO job_logs (job_id, attempt, at, level, message) VALUES ('aaaaaaaaaaaaaaaa', 1, '2026-01-05 10:00:09.000000', 'INFO', 'Succeeded.');
INSERT INTO job_webhooks (job_id, url, status, attempts) VALUES ('aaaaaaaaaaaaaaaa', 'https://hooks.invalid/', 'delivered', 1);
INSERT INTO tenants (name, stored_bytes) VALUES ('default', 12);
INSERT INTO files (tenant, sha256, size, is_awaited, is_written, key) VALUES
  ('default', '9372c470eeadd5ecd9c3c74c2b3cb633f8e2f2fad799250a0f70d652b6b825e4', 5, false, true,
   'sha256/93/9372c470eeadd5ecd9c3c74c2b3cb633f8e2f2fad799250a0f70d652b6b825e4'),
  ('default', 'b718f1354f7247312eca086d9a024afe5fa717ddea5adeddd6f12bcf945b2e8c', 7, false, true,
   'sha256/b7/b718f1354f7247312eca086d9a024afe5fa717ddea5adeddd6f12bcf945b2e8c');
INSERT INTO tokens (id, sha256, tenant, name, is_operator, created_at) VALUES
  ('cccccccccccc', '2e980b2a879c169c242518f406e01913295f820bf64d6b119096bfdc64ecd4d6', 'default', '', false, '2026-01-05 10:00:00.000000');
