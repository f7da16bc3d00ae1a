pytest_plugins = ["asyncaccel.testing", "pytester"]
