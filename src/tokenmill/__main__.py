from tokenmill.cli.main import app

app(prog_name="tokenmill")
