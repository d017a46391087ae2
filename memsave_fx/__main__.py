"""`python -m memsave_fx` is `memsave-fx`."""

from memsave_fx.cli.main import main

raise SystemExit(main())
