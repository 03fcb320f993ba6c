"""The stored format, version 2: the tables, and the enums whose values they store.

The record tables are append-only, which triggers enforce for every writer. The other tables are the work queue.
Times are Unix timestamps. An enum's values are stored, so they must never change.
"""

from enum import IntEnum, StrEnum

VERSION = 2


class Stage(StrEnum):
    """The processing stage of a study. Tasks and deliveries use a subset of these values."""

    WAITING = "waiting"  # for more images, for the PACS, or for a worker
    ANALYSING = "analysing"
    HELD = "held"  # analysed early; the results are held until the quiet period ends
    DELIVERING = "delivering"
    DELIVERED = "delivered"
    FAILED = "failed"
    IGNORED = "ignored"  # not mammography, or discarded
    RECORDED = "recorded"  # finished with nothing to send: silent, passed over or withdrawn


UNRECORDED_STAGES = (Stage.WAITING, Stage.ANALYSING, Stage.HELD)  # the result is not yet recorded
ACTIVE_STAGES = (*UNRECORDED_STAGES, Stage.DELIVERING)
FINISHED_STAGES = (Stage.DELIVERED, Stage.IGNORED, Stage.RECORDED)
CANCELLED = "cancelled"  # the stage of a delivery whose results were replaced or withdrawn before they arrived
VERSIONS_PER_LOSS = 100  # each data loss raises the first version number of later results by this much


class Outcome(StrEnum):
    """The outcome of an analysis. A study has the first outcome, in this order, that any of its models produced."""

    NO_USABLE_IMAGE = "no usable image"  # no standard view arrived, as when a scanner sends only raw data
    NOT_ANALYSED = "not analysed"
    PARTIAL = "partial"  # analysed from fewer than the four views
    SCORED = "scored"  # analysed from all four views; the model's outputs need not include a malignant score
    PASSED_OVER = "passed over"  # skipped because of a rule
    WITHDRAWN = "withdrawn"  # the earlier result is invalid, and no result replaces it


class Cause(StrEnum):
    """The cause of a failure that needs the operator. A delivery can also have a cause from its destination."""

    IMAGES_MISSING = "images-missing"  # deleted after `keep_days`, lost or truncated
    UNCERTAIN_PATIENT = "uncertain-patient"
    SET_ASIDE = "set-aside"  # every analysis attempt failed
    NO_DESTINATION = "no-destination"
    DESTINATION_GONE = "destination-gone"  # removed from the settings
    RESULTS_MISSING = "results-missing"  # lost, truncated, or not of the kinds that the destination is configured for


class WithdrawalCause(StrEnum):
    """The reason why an image no longer belongs to its study."""

    REJECTED = "a rejection note names it"
    OPERATOR = "the operator withdrew it"
    CORRECTED = "it came again with another label"
    MOVED = "it moved to another study"
    NOT_IN_PACS = "the PACS no longer holds it"
    OTHER_PATIENT = "the views of its patient were withdrawn"
    DISCARDED = "the study was discarded"


class Redo(IntEnum):
    """The work that a task repeats if its model has already analysed the same images."""

    NOTHING = 0
    ANALYSE = 1  # analyse again, and deliver to the destinations that lack the results
    RESEND = 2  # analyse again, and deliver to all destinations


class EventKind(StrEnum):
    """The kind of an event in a study's or the node's history."""

    RECEIVED = "received"
    WITHDRAWN = "withdrawn"
    ANALYSED = "analysed"
    SILENT = "silent"
    SHOWN = "shown"
    DELIVERED = "delivered"
    ERROR = "trouble"
    PACS = "pacs"
    EXPIRED = "expired"
    COMMAND = "command"
    STARTED = "started"
    NODE = "node"


# Erasing a patient is the only operation that deletes from these tables.
_APPEND_ONLY_TABLES = (
    *("images", "pixels", "withdrawals", "visibility", "analyses", "retractions", "results"),
    *("events", "refusals", "losses"),
)

_RECORD_TABLES = """
CREATE TABLE images (                       -- one row for each received object and each label that it has had
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    study INTEGER NOT NULL REFERENCES studies,
    at REAL NOT NULL,
    round INTEGER NOT NULL,                 -- in which its UID first arrived; a quiet period separates two rounds
    sender TEXT NOT NULL,
    sop_uid TEXT NOT NULL,                  -- empty for a placeholder image (see migration.py)
    patient_id TEXT NOT NULL,
    accession_number TEXT NOT NULL,
    view TEXT,
    mammography INTEGER NOT NULL,
    decisive INTEGER NOT NULL,              -- whether it can change a result
    label TEXT NOT NULL,                    -- a hash of its patient, view and presentation attributes
    checksum TEXT NOT NULL                  -- of the file as first received
);
CREATE INDEX images_by_study ON images (study);
CREATE INDEX images_by_uid ON images (sop_uid);
CREATE INDEX images_by_patient ON images (patient_id);
CREATE INDEX images_by_accession ON images (accession_number);
CREATE TABLE pixels (                       -- a hash of a view's decoded pixels, once a worker has read them
    image INTEGER NOT NULL REFERENCES images,
    digest TEXT NOT NULL                    -- an image's last row is the current one
);
CREATE INDEX pixels_by_image ON pixels (image);
CREATE INDEX pixels_by_digest ON pixels (digest);
CREATE TABLE withdrawals (
    study INTEGER NOT NULL REFERENCES studies,
    sop_uid TEXT NOT NULL,
    image INTEGER UNIQUE REFERENCES images, -- null if a rejection note arrived before its image
    at REAL NOT NULL,
    cause TEXT NOT NULL
);
CREATE INDEX withdrawals_by_study ON withdrawals (study, sop_uid);
CREATE TABLE visibility (                   -- the last row of a study and model is the current one
    id INTEGER PRIMARY KEY,
    study INTEGER NOT NULL REFERENCES studies,
    model TEXT NOT NULL,
    at REAL NOT NULL,
    shown INTEGER NOT NULL,
    released INTEGER NOT NULL DEFAULT 0,    -- by the operator; no setting or rule overrides a release
    reason TEXT NOT NULL
);
CREATE INDEX visibility_by_study ON visibility (study, model);
CREATE TABLE analyses (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    study INTEGER NOT NULL REFERENCES studies,
    model TEXT NOT NULL,
    version INTEGER NOT NULL,
    at REAL NOT NULL,
    outcome TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    accession_number TEXT NOT NULL,
    threshold REAL,
    software TEXT NOT NULL,
    basis TEXT,                             -- a hash of the study's images at that time; null if unknown
    used TEXT NOT NULL,                     -- JSON: the ids of the model's input images
    replaced TEXT NOT NULL DEFAULT '[]',    -- JSON: the ids of the earlier images that those replaced
    identity BLOB,                          -- the patient's and the study's attributes, to address a withdrawal
    row TEXT NOT NULL,                      -- JSON: the row of the scores CSV
    UNIQUE (study, model, version)
);
CREATE INDEX analyses_by_patient ON analyses (patient_id);
CREATE INDEX analyses_by_accession ON analyses (accession_number);
CREATE TABLE retractions (                  -- analyses that were withdrawn
    analysis INTEGER PRIMARY KEY REFERENCES analyses,
    at REAL NOT NULL,
    reason TEXT NOT NULL
);
CREATE TABLE results (                      -- the DICOM objects created from an analysis
    analysis INTEGER NOT NULL REFERENCES analyses,
    kind TEXT NOT NULL,
    answers TEXT NOT NULL,                  -- JSON: the result kinds that it satisfies
    sop_class_uid TEXT NOT NULL,
    series_instance_uid TEXT NOT NULL,
    sop_uid TEXT NOT NULL,
    UNIQUE (analysis, sop_uid)
);
CREATE INDEX results_by_uid ON results (sop_uid);
CREATE TABLE events (                       -- all other history; the text contains no patient details
    id INTEGER PRIMARY KEY,
    study INTEGER REFERENCES studies,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    words TEXT NOT NULL
);
CREATE INDEX events_by_study ON events (study);
CREATE TABLE refusals (
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    sender TEXT NOT NULL,
    status INTEGER NOT NULL,
    reason TEXT NOT NULL,
    study_uid TEXT NOT NULL                 -- empty if it could not be read
);
CREATE INDEX refusals_by_study ON refusals (study_uid);
CREATE TABLE losses (                       -- one row for each data loss that the node detected
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    first_version INTEGER NOT NULL          -- of later results, for a study whose results may have been lost
);
CREATE VIEW current_images AS
    SELECT images.* FROM images WHERE NOT EXISTS (SELECT 1 FROM withdrawals WHERE image = images.id);
"""

_QUEUE_TABLES = """
CREATE TABLE studies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uid TEXT NOT NULL UNIQUE,
    sender TEXT NOT NULL,                   -- of the first object
    study_date TEXT NOT NULL DEFAULT '',    -- ISO
    first_at REAL NOT NULL,
    known_at REAL NOT NULL,                 -- when its images first arrived, under this UID or another
    last_at REAL NOT NULL,                  -- when the last object that changed it arrived
    resent_at REAL NOT NULL DEFAULT 0,      -- when a deleted image was last received again
    round INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0,    -- incremented when the input changes, to drop older jobs
    priority INTEGER NOT NULL DEFAULT 0,    -- higher values are processed first
    start_at REAL NOT NULL DEFAULT 0,       -- when analysis may begin
    due_at REAL NOT NULL DEFAULT 0,         -- when the quiet period ends
    quiet INTEGER NOT NULL DEFAULT 1,       -- the running node has seen the quiet period end
    look_up_at REAL,                        -- when to query the PACS for the study's images
    awaits_pacs INTEGER NOT NULL DEFAULT 0, -- analysis waits for the first attempt at that query
    asked_revision INTEGER,                 -- the revision at the last PACS query
    discarded TEXT,                         -- the failure reason, if the operator discarded it
    stage TEXT NOT NULL,                    -- this and later columns cache what other tables imply
    outcome TEXT,
    reason TEXT,
    cause TEXT,
    finished_at REAL,
    analysis_s REAL
);
CREATE INDEX studies_by_stage ON studies (stage, last_at);
CREATE INDEX studies_by_outcome ON studies (outcome, last_at);
CREATE INDEX studies_by_sender ON studies (sender, outcome, last_at);
CREATE INDEX studies_by_arrival ON studies (last_at);
CREATE INDEX studies_settling ON studies (due_at) WHERE NOT quiet;
CREATE INDEX studies_to_look_up ON studies (look_up_at) WHERE look_up_at IS NOT NULL;
CREATE TABLE tasks (                        -- a model's outstanding work on a study
    study INTEGER NOT NULL REFERENCES studies,
    model TEXT NOT NULL,
    stage TEXT NOT NULL,                    -- waiting, analysing, held or failed
    redo INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    put_back_at REAL NOT NULL DEFAULT 0,
    reason TEXT,
    cause TEXT,
    held TEXT,                              -- JSON: the analysis to record when the quiet period ends
    PRIMARY KEY (study, model)
);
CREATE INDEX tasks_by_stage ON tasks (stage);
CREATE TABLE files (                        -- the spool: an image, or a result
    name TEXT PRIMARY KEY,
    study INTEGER NOT NULL REFERENCES studies,
    checksum TEXT NOT NULL,
    image INTEGER UNIQUE REFERENCES images,
    damaged INTEGER NOT NULL DEFAULT 0,
    model TEXT,                             -- of a result
    analysis INTEGER REFERENCES analyses,   -- of a result, once it is no longer held
    answers TEXT                            -- of a result
);
CREATE INDEX files_by_study ON files (study);
CREATE INDEX files_by_analysis ON files (analysis);
CREATE TABLE trash (name TEXT PRIMARY KEY); -- files that may be in the spool and must be deleted
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    study INTEGER NOT NULL REFERENCES studies,
    analysis INTEGER NOT NULL REFERENCES analyses,
    model TEXT NOT NULL,
    destination TEXT NOT NULL,
    rejection INTEGER NOT NULL DEFAULT 0,   -- a rejection note for the results
    stage TEXT NOT NULL,                    -- delivering, delivered, failed or cancelled
    priority INTEGER NOT NULL DEFAULT 0,
    at REAL NOT NULL,
    begun INTEGER NOT NULL DEFAULT 0,       -- the destination may have received some of it
    attempts INTEGER NOT NULL DEFAULT 0,
    next_at REAL NOT NULL DEFAULT 0,
    tried_at REAL,
    reason TEXT,
    cause TEXT,
    comment TEXT                            -- the destination's own message, which may name the patient
);
CREATE INDEX deliveries_by_study ON deliveries (study);
CREATE INDEX deliveries_by_analysis ON deliveries (analysis);
CREATE INDEX deliveries_by_turn ON deliveries (destination, stage, priority DESC, next_at);
CREATE TABLE destinations (
    name TEXT PRIMARY KEY,
    in_use INTEGER NOT NULL DEFAULT 1,      -- by the node when it last started
    tried_at REAL,
    delivered_at REAL,
    failing_since REAL,
    paused_until REAL NOT NULL DEFAULT 0,
    reason TEXT,
    cause TEXT
);
CREATE TABLE models (                       -- the node's models at its last start
    name TEXT PRIMARY KEY,
    position INTEGER NOT NULL,
    silent INTEGER NOT NULL
);
CREATE TABLE silent_phases (
    model TEXT NOT NULL,
    first_day TEXT NOT NULL,
    end_day TEXT                            -- the day on which it was first shown again
);
CREATE TABLE flags (name TEXT PRIMARY KEY); -- 'erasing' during an erasure; 'backup' in an unused backup
"""

_TRIGGERS = "".join(
    f"""
CREATE TRIGGER {table}_never_change BEFORE UPDATE ON {table}
    BEGIN SELECT RAISE(ABORT, 'the record is only added to'); END;
CREATE TRIGGER {table}_stay BEFORE DELETE ON {table} WHEN NOT EXISTS (SELECT 1 FROM flags WHERE name = 'erasing')
    BEGIN SELECT RAISE(ABORT, 'the record is only added to'); END;
"""
    for table in _APPEND_ONLY_TABLES
)

SCHEMA = f"{_QUEUE_TABLES}{_RECORD_TABLES}{_TRIGGERS}PRAGMA user_version = {VERSION};"
