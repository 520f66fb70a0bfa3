import sqlalchemy as sa

from gradcost import Profile
from gradcost.service.store import jobs, results
from tests.support.queueing import saved


def test_a_profile_comes_back_whole(database, mlp_profile):
    assert (
        Profile.model_validate(results.profile(database, saved(database, mlp_profile)))
        == mlp_profile
    )


def test_functions_are_rows_that_sql_can_sum_beyond_32_bits(database, mlp_profile):
    functions = [f.model_copy(update={"self_used_bytes": 2**40}) for f in mlp_profile.functions]
    memory = mlp_profile.memory.model_copy(update={"peak_bytes": 80 * 2**30})
    job_id = saved(
        database, mlp_profile.model_copy(update={"functions": functions, "memory": memory})
    )
    query = "SELECT sum(self_used_bytes), sum(self_at_peak_bytes) FROM functions WHERE job_id = :id"
    with database.transaction() as connection:
        sums = connection.execute(sa.text(query), {"id": job_id}).one()
    assert tuple(sums) == (len(functions) * 2**40, memory.step_peak_bytes)
    assert jobs.get(database, job_id).peak_bytes == 80 * 2**30
