"""The reference on the REST API lists the routes, fields and tables that the service has."""

import re
from contextlib import closing

import pytest
import sqlalchemy as sa

from gradcost.schema.job import Job
from gradcost.service.store.migrate import open_database
from gradcost.settings import Settings
from gradcost_api.replies.errors import _STATUS
from tests.support.queueing import saved
from tests.support.serving import serving
from tests.support.specs import ROOT

PAGE = (ROOT / "docs/reference/rest-api.md").read_text(encoding="utf-8")
# The text below the table of queries describes these once, for all routes.
SHARED_PARAMETERS = {"limit", "cursor", "format", "all"}


def rows_under(heading):
    """The cells of the first table after a heading, without the table's header."""
    after = re.split(rf"^#+ {heading}\n", PAGE, flags=re.MULTILINE)[1]
    lines = re.search(r"(^\|.*\n)+", after, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def names_in(*cells):
    return {name.strip('"') for cell in cells for name in re.findall(r"`([^`]+)`", cell)}


def first_column(heading):
    return names_in(*(row[0] for row in rows_under(heading)))


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    """By route, as the page writes it: `GET /v1/jobs/{id}`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADCOST_DATA", str(tmp_path_factory.mktemp("data")))
        settings = Settings.from_environment()
    with closing(open_database(settings.database_url)) as opened, serving(opened, settings) as api:
        paths = api.get("/openapi.json").json()["paths"]
    return {
        f"{method.upper()} " + re.sub(r"\{\w+_id\}", "{id}", path): operation
        for path, methods in paths.items()
        for method, operation in methods.items()
    }


def test_the_routes_are_those_of_the_openapi_document(operations):
    assert first_column("Routes") | first_column("Queries") == set(operations)


def test_each_query_lists_the_parameters_that_it_takes(operations):
    listed, taken = {}, {}
    for cell, _, parameters in rows_under("Queries"):
        (route,) = names_in(cell)
        filters = first_column("Filters of jobs") if "filters of jobs" in parameters else set()
        listed[route] = names_in(parameters) | filters
        own = {p["name"] for p in operations[route].get("parameters", []) if p["in"] == "query"}
        taken[route] = own - SHARED_PARAMETERS
    assert listed == taken


def test_the_fields_are_those_of_a_job():
    assert first_column("A job") == set(Job.model_fields)


def test_each_refusal_has_the_status_that_the_api_sends():
    rows = rows_under("Why a request was refused")
    assert {kind: int(status) for status, kinds, _ in rows for kind in names_in(kinds)} == _STATUS


def test_the_tables_and_columns_exist_in_a_migrated_database(database):
    listed = {table.strip("`"): names_in(columns) for table, _, columns in rows_under("SQL")}
    assert "jobs" in listed
    with database.statement() as connection:
        schema = sa.inspect(connection)
        for table, columns in listed.items():
            assert columns <= {column["name"] for column in schema.get_columns(table)}, table


def test_the_example_queries_find_a_stored_job(database, mlp_profile):
    saved(database, mlp_profile, name="distilgpt2-128", labels={"branch": "main"})
    queries = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    lines, series = (database.dicts(sa.text(query)) for query in queries)
    assert 0 < lines[0]["bytes"] <= mlp_profile.memory.peak_bytes
    assert [point["peak_bytes"] for point in series] == [mlp_profile.memory.peak_bytes]
