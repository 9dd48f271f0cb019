#!/bin/bash
# Build NaMaster, and h5py with MPI, in the conda environment of `make test-hpc`.
set -euo pipefail
prefix=$(cd "${1:?usage: build-hpc.sh ENV}" && pwd)
export PATH=$prefix/bin:$PATH CPPFLAGS=-I$prefix/include
export LDFLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

pip install -q setuptools numpy
pip download -q --no-deps --no-build-isolation pymaster==3.0.1
tar xzf pymaster-*.tar.gz --strip-components=1
# Where it finds this file, its build downloads no HEALPix of its own.
mkdir -p _deps/lib && ln -s "$prefix/lib/libchealpix.so" _deps/lib/libchealpix.a
pip install -q --no-deps --no-build-isolation . fitsio==1.4.2

CC=mpicc MPICH_CC=gcc CFLAGS=-O0 HDF5_MPI=ON HDF5_DIR=$prefix \
  pip install -q --no-deps --no-cache-dir --no-binary h5py h5py
