"""The pages. `docs/reference/dashboard.md` is their manual."""

from gradcost_api.dashboard import compare, fit, history, jobs, new, service, signin
from gradcost_api.replies import assets

ROUTERS = [part.router for part in (jobs, new, fit, compare, history, service, signin, assets)]
