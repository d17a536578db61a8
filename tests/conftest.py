import os

os.environ["MINIDYNAMO_STRICT"] = "1"
