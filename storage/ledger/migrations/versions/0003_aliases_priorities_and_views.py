"""Model aliases and their history, job priority and order, the state `undelivered`, and the documented views."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# PostgreSQL's JSON operators reject a whole value that has an escaped NUL or an unpaired surrogate.
_INVALID_ESCAPE = r"\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f].."


class _Sqlite:
    now = "(julianday('now') - 2440587.5) * 86400.0"
    join_aliases = "group_concat(alias, ',')"
    is_number = "metric.type IN ('integer', 'real')"
    number = "CAST(metric.value AS REAL)"

    def get_text(self, column: str, *keys: str) -> str:
        return f"json_extract({self._sanitize_json(column)}, '{'.'.join(('$', *keys))}')"

    def list_items(self, column: str, *keys: str) -> str:
        return f"json_each({self._sanitize_json(column)}, '{'.'.join(('$', *keys))}')"

    def convert_time(self, column: str) -> str:
        return f"datetime({column}, 'unixepoch')"

    def _sanitize_json(self, column: str) -> str:
        """Replace the non-finite numbers that Python writes, which SQLite before 3.42 rejects."""
        for literal in ("NaN", "-Infinity", "Infinity") if column in ("jobs.metrics", "jobs.plan", "card") else ():
            for prefix in ('": ', ", ", "["):
                column = f"replace({column}, '{prefix}{literal}', '{prefix}null')"
        return column


class _Postgresql:
    now = "EXTRACT(EPOCH FROM clock_timestamp())"
    join_aliases = "string_agg(alias, ',')"
    is_number = "json_typeof(metric.value) = 'number'"
    number = "CASE WHEN json_typeof(metric.value) = 'number' THEN CAST(metric.value #>> '{}' AS DOUBLE PRECISION) END"

    def get_text(self, column: str, *keys: str) -> str:
        return f"({self._sanitize_json(column)} #>> '{{{','.join(keys)}}}')"

    def list_items(self, column: str, *keys: str) -> str:
        return f"json_each({self._sanitize_json(column)} #> '{{{','.join(keys)}}}')"

    def convert_time(self, column: str) -> str:
        return f"to_timestamp({column})"

    def _sanitize_json(self, column: str) -> str:
        return rf"CAST(regexp_replace(CAST({column} AS TEXT), '{_INVALID_ESCAPE}', '\\ufffd', 'g') AS JSON)"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("priority", sa.Text(), nullable=False, server_default="normal"))
    op.add_column("jobs", sa.Column("after_job_ids", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("needs_announcement", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute(
        "UPDATE jobs SET state = 'undelivered' "
        "WHERE state = 'done' AND delivered IS NULL AND CAST(destination AS TEXT) <> '{}'"
    )
    op.create_table(
        "model_aliases",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("alias", sa.Text(), primary_key=True),
        sa.Column("version", sa.Integer(), nullable=False),
    )
    op.create_table(
        "model_promotions",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False, index=True),
        sa.Column("alias", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer()),
        sa.Column("previous_version", sa.Integer()),
        sa.Column("job_id", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    connection = op.get_bind()
    for name, query in _build_views(_Sqlite() if connection.dialect.name == "sqlite" else _Postgresql()).items():
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}")


def _build_views(sql: _Sqlite | _Postgresql) -> dict[str, str]:
    model_name, model_version = sql.get_text("jobs.model", "name"), sql.get_text("jobs.model", "version")
    job_model = f"""
        CASE {sql.get_text("jobs.model", "source")}
            WHEN 'registry' THEN {model_name} || ':' || {model_version}
            WHEN 'awaited' THEN {model_name}
            ELSE {model_name} || '@' || substr({model_version}, 1, 12)
        END"""
    row_counts = ", ".join(
        f"coalesce(CAST({sql.get_text('jobs.metrics', 'counts', name)} AS BIGINT), 0) AS rows_{name}"
        for name in ("scored", "rejected", "truncated", "reused")
    )
    produced_model = sql.get_text("jobs.plan", "produced")
    job_metrics = " UNION ALL ".join(
        f"""
        SELECT jobs.id, jobs.kind, coalesce({produced_model}, {job_model}), '{prefix}' || metric.key, {sql.number},
            {sql.convert_time("coalesce(jobs.finished_at, jobs.created_at)")}
        FROM jobs, {sql.list_items("jobs.metrics", *keys)} AS metric WHERE {sql.is_number}"""
        for prefix, keys in (("", ()), ("against.", ("against",)), ("majority_baseline.", ("majority_baseline",)))
    )
    return {
        "sentmill_jobs": f"""
            SELECT id, kind, key,
                CASE
                    WHEN (state = 'staging' OR (state IN ('waiting', 'queued', 'running') AND NOT on_cluster))
                        AND NOT EXISTS (SELECT 1 FROM runners WHERE id = attendant AND lease_until > {sql.now})
                    THEN 'interrupted' ELSE state
                END AS state,
                error, priority, {job_model} AS model,
                coalesce({sql.get_text("jobs.destination", "path")}, {produced_model},
                    {sql.get_text("jobs.spec", "name")}) AS target,
                rows_read, {row_counts},
                {sql.convert_time("created_at")} AS created_at, {sql.convert_time("started_at")} AS started_at,
                {sql.convert_time("finished_at")} AS finished_at, finished_at - created_at AS seconds
            FROM jobs""",
        "sentmill_models": f"""
            SELECT name || ':' || version AS model, name, version, {sql.get_text("card", "kind")} AS kind,
                (SELECT {sql.join_aliases} FROM (
                    SELECT alias FROM model_aliases WHERE name = models.name AND version = models.version ORDER BY alias
                ) AS sorted) AS aliases,
                {sql.get_text("card", "base")} AS base, {sql.get_text("card", "job")} AS job_id,
                {sql.convert_time("created_at")} AS created_at
            FROM models WHERE NOT removed""",
        # A model's card keeps its metrics after its job is removed.
        "sentmill_metrics": f"""
            SELECT {sql.get_text("card", "job")} AS job_id, CAST(NULL AS TEXT) AS kind, name || ':' || version AS model,
                metric.key AS metric, {sql.number} AS value, {sql.convert_time("created_at")} AS measured_at
            FROM models, {sql.list_items("card", "metrics")} AS metric
            WHERE {sql.is_number} AND NOT removed
                AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id = {sql.get_text("card", "job")})
            UNION ALL {job_metrics}""",
        "sentmill_promotions": f"""
            SELECT id, name, alias, action, version, previous_version, job_id,
                {sql.convert_time("created_at")} AS created_at
            FROM model_promotions""",
    }
