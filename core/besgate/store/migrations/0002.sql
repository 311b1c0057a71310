-- The second format. `_seal_secrets` and `_bind_accounts` follow these statements.

ALTER TABLE jobs ADD COLUMN line TEXT NOT NULL DEFAULT '';
UPDATE jobs SET line = owner || ' ' || account || ' ' || substr(coalesce(queue, ''), 1, 256)
WHERE outcome IS NULL;
DROP INDEX jobs_by_phase;
CREATE INDEX jobs_by_phase ON jobs (backend, phase, line, priority DESC, id);

-- The engine takes a piece of each of these at a time, from each owner or awaited job.
DROP INDEX jobs_to_stop;
CREATE INDEX jobs_to_stop ON jobs (backend, owner, id) WHERE stop IS NOT NULL AND outcome IS NULL;
DROP INDEX jobs_to_activate;
CREATE INDEX jobs_to_activate ON jobs (owner, priority DESC, id, parent)
WHERE blocks = 16 AND phase = 'waiting' AND stop IS NULL;
DROP INDEX dependencies_settled;
CREATE INDEX dependencies_settled ON dependencies (awaited_id, job_id) WHERE outcome IS NOT NULL;
ALTER TABLE requests ADD COLUMN owner TEXT NOT NULL DEFAULT '';
DROP INDEX requests_open;
CREATE INDEX requests_open ON requests (backend, owner, number) WHERE answered_at IS NULL;

ALTER TABLE jobs ADD COLUMN earlier_usage JSON;
ALTER TABLE jobs ADD COLUMN linked_by INTEGER;
ALTER TABLE jobs ADD COLUMN has_termination BOOLEAN NOT NULL DEFAULT false;
ALTER TABLE jobs ADD COLUMN removes_results BOOLEAN NOT NULL DEFAULT false;
UPDATE jobs SET has_termination = true, removes_results = true
WHERE expires_at IS NOT NULL AND (outcome IS NULL OR id IN (
    SELECT job_id FROM descriptions WHERE CAST(description AS TEXT) LIKE '%"termination_time": "%'
));

-- What a job that has been removed had used, and what the totals can be filtered by.
CREATE TABLE past_jobs (
    id INTEGER NOT NULL PRIMARY KEY, parent INTEGER, exit_code INTEGER,
    owner TEXT, account TEXT, backend TEXT, name TEXT, project TEXT, queue TEXT,
    native_id TEXT, state TEXT, substate TEXT, outcome TEXT, template_token TEXT,
    created_at DOUBLE, started_at DOUBLE, ended_at DOUBLE,
    wall_time DOUBLE, core_time DOUBLE, cpu_time DOUBLE, max_memory INTEGER
);
CREATE INDEX past_jobs_by_owner ON past_jobs (owner);
CREATE INDEX past_jobs_by_created_at ON past_jobs (created_at);

-- The directories in which expired jobs have left results.
CREATE TABLE leftovers (
    id INTEGER NOT NULL PRIMARY KEY, owner TEXT, account TEXT, name TEXT, home TEXT, ended_at DOUBLE
);
CREATE INDEX leftovers_by_owner ON leftovers (owner, id);
CREATE INDEX leftovers_by_home ON leftovers (home);

INSERT INTO counters (name, value) VALUES ('access', 0); -- see `Users.revision`
ALTER TABLE tokens ADD COLUMN metrics BOOLEAN NOT NULL DEFAULT false;
ALTER TABLE jobs ADD COLUMN reach JSON;
ALTER TABLE jobs ADD COLUMN template_token TEXT;
CREATE INDEX jobs_by_template_token ON jobs (template_token) WHERE template_token IS NOT NULL;
CREATE INDEX jobs_by_account_and_owner ON jobs (account, owner);
-- A user who was added with a token for templates has submitted with nothing else.
UPDATE jobs SET template_token = coalesce(identity, owner) WHERE coalesce(identity, owner) IN (
    SELECT name FROM users JOIN tokens ON identity = name
    WHERE parent IS NULL AND CAST(templates AS TEXT) <> '[]'
);

-- A job's `SECRET_FIELDS`, sealed. A sweep has one row. It goes once their files have.
CREATE TABLE surroundings (
    job_id INTEGER NOT NULL PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    sealed BLOB NOT NULL
);

ALTER TABLE plugin_records ADD COLUMN sealed BLOB; -- in place of the value

-- The uid that each of a site's accounts had when last seen, and when that changed, if ever.
CREATE TABLE accounts (name TEXT NOT NULL PRIMARY KEY, uid INTEGER NOT NULL, since DOUBLE NOT NULL);

-- Those whose jobs, tokens and plugins' records the service has yet to see to.
CREATE TABLE removals (
    name TEXT NOT NULL, at DOUBLE NOT NULL, has_new_uid BOOLEAN NOT NULL,
    PRIMARY KEY (name, at)
);

-- On a sweep's own row. Its description and those of its members then have only what differs.
ALTER TABLE descriptions ADD COLUMN shared JSON;

-- The sweeps whose members are being written. `written_at` is 0 for one that has been given up.
CREATE TABLE partial_sweeps (id INTEGER NOT NULL PRIMARY KEY, written_at DOUBLE NOT NULL);
