from setuptools import find_namespace_packages, setup

# kernels/ installs through the symlink cute_kernels/kernels. At the top level the name would
# shadow Hugging Face's `kernels` package.
setup(
    packages=find_namespace_packages(include=["cute_kernels*"], exclude=["*__pycache__"]),
    package_data={"": ["*.json", "py.typed"]},
)
