from specc.tools.main import main

if __name__ == "__main__":
    main("specc.tools.bench.gpu.command:main", f"python -m {__spec__.name}")
