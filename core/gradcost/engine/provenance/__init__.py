"""Where a model's code comes from: keep a job to one commit's, and prove it afterwards."""

from gradcost.engine.provenance.loaded import files_of, lines_of
from gradcost.engine.provenance.proof import proven
from gradcost.engine.provenance.redirect import enter, enter_folder, redirect_imports

__all__ = ["enter", "enter_folder", "files_of", "lines_of", "proven", "redirect_imports"]
