from fused_ntm.cli import main

raise SystemExit(main())
