from allocscope.cli import main

raise SystemExit(main())
