-- The first format. Times are Unix seconds.

-- `JobRecord` says what the columns mean.
CREATE TABLE jobs (
    id INTEGER NOT NULL PRIMARY KEY,
    owner TEXT NOT NULL, account TEXT NOT NULL, backend TEXT NOT NULL,
    phase TEXT NOT NULL, state TEXT NOT NULL, home TEXT NOT NULL, directory TEXT NOT NULL,
    name TEXT, idempotency_key TEXT, request_digest TEXT, substate TEXT, reason TEXT,
    tag TEXT, native_id TEXT, queue TEXT, stop TEXT, verdict TEXT, outcome TEXT, project TEXT,
    verdict_at DOUBLE,
    slots INTEGER NOT NULL, attempt INTEGER NOT NULL, doubts INTEGER NOT NULL,
    priority INTEGER NOT NULL, blocks INTEGER NOT NULL, reruns INTEGER NOT NULL,
    identity TEXT, array_key TEXT, requeue_key TEXT,
    exit_code INTEGER, usage JSON, members JSON, parent INTEGER,
    rerunnable BOOLEAN NOT NULL, requeue BOOLEAN NOT NULL, takes_turns BOOLEAN NOT NULL,
    has_staging BOOLEAN NOT NULL, stages_out BOOLEAN NOT NULL,
    created_at DOUBLE NOT NULL, started_at DOUBLE, ended_at DOUBLE, expires_at DOUBLE,
    labels JSON NOT NULL, hosts JSON NOT NULL, resources JSON NOT NULL, notices JSON NOT NULL
);
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE INDEX jobs_by_phase ON jobs (backend, phase, owner, priority DESC, id);
CREATE UNIQUE INDEX jobs_by_key ON jobs (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_to_stop ON jobs (backend) WHERE stop IS NOT NULL AND outcome IS NULL;
CREATE INDEX jobs_to_activate ON jobs (id) WHERE blocks = 16; -- `Block.ACTIVATION` alone
CREATE INDEX jobs_unfinished ON jobs (created_at) WHERE outcome IS NULL;
CREATE INDEX jobs_by_expiry ON jobs (expires_at) WHERE expires_at IS NOT NULL;
-- For the filter terms.
CREATE INDEX jobs_by_account ON jobs (account);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_created_at ON jobs (created_at);
CREATE INDEX jobs_by_substate ON jobs (substate) WHERE substate IS NOT NULL;
CREATE INDEX jobs_by_outcome ON jobs (outcome) WHERE outcome IS NOT NULL;
CREATE INDEX jobs_by_parent ON jobs (parent) WHERE parent IS NOT NULL;
CREATE INDEX jobs_by_name ON jobs (head(name)) WHERE name IS NOT NULL;
CREATE INDEX jobs_by_project ON jobs (head(project)) WHERE project IS NOT NULL;
CREATE INDEX jobs_by_queue ON jobs (head(queue)) WHERE queue IS NOT NULL;
CREATE INDEX jobs_by_native_id ON jobs (head(native_id)) WHERE native_id IS NOT NULL;

-- The same as `jobs.labels`, in a form that can be searched.
CREATE TABLE labels (
    job_id INTEGER NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    name TEXT NOT NULL, value TEXT NOT NULL
);
CREATE INDEX labels_by_job ON labels (job_id);
CREATE INDEX labels_by_value ON labels (head(name), head(value), job_id);

-- Read for every submission and for the factory attributes, where counting rows would be too slow.
CREATE TABLE job_counts (
    owner TEXT NOT NULL PRIMARY KEY, jobs INTEGER NOT NULL, unfinished INTEGER NOT NULL
);

-- For the metrics, which are asked for every few seconds.
CREATE TABLE ended_counts (
    backend TEXT NOT NULL, outcome TEXT NOT NULL, kept INTEGER NOT NULL, ever INTEGER NOT NULL,
    PRIMARY KEY (backend, outcome)
);

-- Apart from `jobs`, whose rows are read often and so should stay small.
CREATE TABLE descriptions (
    job_id INTEGER NOT NULL PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    description JSON NOT NULL
);

-- The commit that ends a job sets `outcome` in the rows that wait for it.
CREATE TABLE dependencies (
    job_id INTEGER NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    awaited_id INTEGER NOT NULL, kind TEXT NOT NULL, outcome TEXT,
    PRIMARY KEY (job_id, awaited_id, kind)
);
CREATE INDEX dependencies_by_awaited ON dependencies (awaited_id);
CREATE INDEX dependencies_settled ON dependencies (outcome) WHERE outcome IS NOT NULL;

-- What the front asks the engine to do to a job, and the answer.
CREATE TABLE requests (
    number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    backend TEXT NOT NULL, request JSON NOT NULL, answered_at DOUBLE, refusal JSON
);
CREATE INDEX requests_open ON requests (backend) WHERE answered_at IS NULL;

-- A job's staging with its credentials, sealed. The commit that ends it erases them.
CREATE TABLE secrets (
    job_id INTEGER NOT NULL PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    sealed BLOB NOT NULL
);

-- Events outlive their job for a while, so that whoever follows them misses none.
CREATE TABLE events (
    number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    job_id INTEGER NOT NULL, parent INTEGER, at DOUBLE NOT NULL, owner TEXT NOT NULL,
    state TEXT NOT NULL, substate TEXT, outcome TEXT, reason TEXT, exit_code INTEGER,
    orphaned_at DOUBLE
);
CREATE INDEX events_by_job ON events (job_id);
CREATE INDEX events_orphaned ON events (orphaned_at) WHERE orphaned_at IS NOT NULL;

CREATE TABLE plugin_records (
    plugin TEXT NOT NULL, key TEXT NOT NULL, value JSON NOT NULL,
    PRIMARY KEY (plugin, key)
);

-- Attempts that can no longer run, but may still sit in a scheduler's queue. They outlive their job.
CREATE TABLE strays (
    tag TEXT NOT NULL PRIMARY KEY,
    backend TEXT NOT NULL, account TEXT NOT NULL, home TEXT NOT NULL, watch_until DOUBLE NOT NULL
);

-- One row: which replica runs the engine. No one does once it has expired, by the database's clock.
CREATE TABLE lease (epoch INTEGER NOT NULL PRIMARY KEY, holder TEXT, expires_at DOUBLE NOT NULL);
INSERT INTO lease (epoch, expires_at) VALUES (0, 0);

-- Attempts that were being submitted when an epoch ended. Its engine may wake, and submit them yet.
CREATE TABLE unconfirmed (
    tag TEXT NOT NULL, epoch INTEGER NOT NULL, job_id INTEGER NOT NULL,
    backend TEXT NOT NULL, account TEXT NOT NULL, home TEXT NOT NULL, since DOUBLE NOT NULL,
    PRIMARY KEY (tag, epoch)
);

CREATE TABLE users (
    name TEXT NOT NULL PRIMARY KEY, role TEXT NOT NULL, account TEXT, created_at DOUBLE NOT NULL
);

CREATE TABLE tokens (
    id TEXT NOT NULL PRIMARY KEY,
    parent TEXT REFERENCES tokens (id) ON DELETE CASCADE,
    hash TEXT NOT NULL, identity TEXT NOT NULL, role TEXT NOT NULL, account TEXT, label TEXT,
    claims JSON NOT NULL, templates JSON NOT NULL, read_only BOOLEAN NOT NULL,
    created_at DOUBLE NOT NULL, expires_at DOUBLE
);
CREATE UNIQUE INDEX tokens_by_hash ON tokens (hash);
CREATE INDEX tokens_by_identity ON tokens (identity);

-- The users, accounts and portals that an administrator has barred.
CREATE TABLE bars (name TEXT NOT NULL PRIMARY KEY);

-- The rows of `KeyValues`.
CREATE TABLE facts (key TEXT NOT NULL PRIMARY KEY, value JSON NOT NULL);

-- The last job id that was given out, and the revision of each plugin's records.
CREATE TABLE counters (name TEXT NOT NULL PRIMARY KEY, value INTEGER NOT NULL);
INSERT INTO counters (name, value) VALUES ('job', 0);
