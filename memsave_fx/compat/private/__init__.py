"""The private names that the package uses, so that a new release breaks only `compat`.

Spell a name of torch's in full, from `torch.` on, and `compat/features.py` checks it on first use.
One that is reached in another way goes in the table there.
"""

from memsave_fx.compat.private.autograd import *
from memsave_fx.compat.private.codegen import *
from memsave_fx.compat.private.dispatch import *
from memsave_fx.compat.private.dynamo import *
from memsave_fx.compat.private.fakes import *
from memsave_fx.compat.private.kernels import *
from memsave_fx.compat.private.libraries import *
from memsave_fx.compat.private.modules import *
from memsave_fx.compat.private.profiler import *
from memsave_fx.compat.private.settings import *
