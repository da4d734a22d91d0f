"""Small programs of the kinds that a newcomer writes, each in ordinary TileLang."""

import tilelang.language as T

ROWS, WIDTH = 6, 200


def floats(*shape):
    return T.Tensor(shape, "float32")


def elementwise():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(ROWS, WIDTH)):
        with T.Kernel(ROWS, T.ceildiv(WIDTH, 64), threads=64) as (row, piece):
            for j in T.Parallel(64):
                column = piece * 64 + j
                value = x[row, column]
                if value > 1:
                    out[row, column] = T.log(value) + T.sqrt(value)
                elif value > 0:
                    out[row, column] = T.sigmoid(value) * T.pow(value, 2.5)
                else:
                    out[row, column] = T.exp(value) + T.sin(value) + T.floor(value)

    return program


def broadcasting():
    @T.prim_func
    def program(
        x: floats(ROWS, WIDTH), scale: floats(ROWS), bias: floats(WIDTH), out: floats(ROWS, WIDTH)
    ):
        with T.Kernel(T.ceildiv(ROWS, 4), T.ceildiv(WIDTH, 64), threads=64) as (down, across):
            for i, j in T.Parallel(4, 64):
                row, column = down * 4 + i, across * 64 + j
                out[row, column] = T.clamp(x[row, column] * scale[row] + bias[column], -1.0, 1.0)

    return program


def reduction():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(ROWS)):
        with T.Kernel(T.ceildiv(ROWS, 4), threads=64) as block:
            tile = T.alloc_fragment((4, 256), "float32")
            largest = T.alloc_fragment((4,), "float32")
            total = T.alloc_fragment((4,), "float32")
            T.copy(x[block * 4, 0], tile)
            T.reduce_absmax(tile, largest, dim=1)
            T.reduce_abssum(tile, total, dim=1)
            for i in T.Parallel(4):
                out[block * 4 + i] = total[i] / largest[i]

    return program


def reducer():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(ROWS)):
        with T.Kernel(T.ceildiv(ROWS, 4), threads=64) as block:
            least = T.alloc_reducer((4,), "float32", op="min")
            result = T.alloc_fragment((4,), "float32")
            T.reducer_init(least)
            for piece in T.serial(T.ceildiv(WIDTH, 64)):
                for i, j in T.Parallel(4, 64):
                    if piece * 64 + j < WIDTH:
                        T.reducer_update(least[i], x[block * 4 + i, piece * 64 + j] + 9)
            T.finalize_reducer(least, result)
            T.copy(result, out[block * 4])

    return program


def tiled_product():
    @T.prim_func
    def program(
        a: T.Tensor((70, 48), "float16"),
        b: T.Tensor((48, 40), "float16"),
        out: floats(70, 40),
    ):
        with T.Kernel(2, threads=128) as worker:
            left = T.alloc_shared((32, 32), "float16")
            right = T.alloc_shared((32, 32), "float16")
            sums = T.alloc_fragment((32, 32), "float32")
            for down, across in T.Persistent([3, 2], 2, worker):
                T.clear(sums)
                for step in T.Pipelined(2, num_stages=0):
                    T.copy(a[down * 32, step * 32], left)
                    T.copy(b[step * 32, across * 32], right)
                    T.gemm(left, right, sums)
                T.copy(sums, out[down * 32, across * 32])

    return program


def gemv_by_iteration():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), vector: floats(WIDTH), out: floats(ROWS)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(ROWS):
                total = T.alloc_var("float32")
                total = 0.0
                for j in T.serial(WIDTH):
                    total += x[i, j] * vector[j]
                out[i] = total

    return program


def gemv_by_thread():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), vector: floats(WIDTH), out: floats(ROWS)):
        with T.Kernel(T.ceildiv(ROWS, 2), threads=(32, 2)) as block:
            lane, team = T.get_thread_binding(0), T.get_thread_binding(1)
            partial = T.alloc_shared((2, 32), "float32")
            piece = T.alloc_local((4,), "float32")
            total = T.alloc_local((1,), "float32")
            T.clear(total)
            for first in T.serial(lane * 4, WIDTH, 128):
                for j in T.vectorized(4):
                    piece[j] = x[block * 2 + team, first + j]
                for j in T.serial(4):
                    total[0] += piece[j] * vector[first + j]
            partial[team, lane] = total[0]
            for level in T.serial(5):
                T.sync_threads()
                if lane < 16 >> level:
                    partial[team, lane] += partial[team, lane + (16 >> level)]
            if lane == 0:
                out[block * 2 + team] = partial[team, 0]

    return program


def online_softmax():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(ROWS, WIDTH)):
        with T.Kernel(T.ceildiv(ROWS, 4), threads=64) as block:
            tile = T.alloc_fragment((4, 64), "float32")
            peak = T.alloc_fragment((4,), "float32")
            old_peak = T.alloc_fragment((4,), "float32")
            total = T.alloc_fragment((4,), "float32")
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            for piece in T.serial(T.ceildiv(WIDTH, 64)):
                for i, j in T.Parallel(4, 64):
                    column = piece * 64 + j
                    tile[i, j] = (
                        x[block * 4 + i, column] if column < WIDTH else -T.infinity("float32")
                    )
                T.copy(peak, old_peak)
                T.reduce_max(tile, peak, dim=1, clear=False)
                for i, j in T.Parallel(4, 64):
                    tile[i, j] = T.exp(tile[i, j] - peak[i])
                for i in T.Parallel(4):
                    total[i] *= T.exp(old_peak[i] - peak[i])
                T.reduce_sum(tile, total, dim=1, clear=False)
            for piece in T.serial(T.ceildiv(WIDTH, 64)):
                for i, j in T.Parallel(4, 64):
                    row, column = block * 4 + i, piece * 64 + j
                    out[row, column] = T.exp(x[row, column] - peak[i]) / total[i]

    return program


def atomic_addition():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(WIDTH + 3)):
        with T.Kernel(ROWS, threads=64) as row:
            tile = T.alloc_shared((WIDTH,), "float32")
            T.copy(x[row, :], tile)
            T.atomic_add(out[0:WIDTH], tile)
            for j in T.Parallel(WIDTH):
                if tile[j] > 0:
                    T.atomic_add(out[WIDTH], 1.0)
            T.atomic_add(out[WIDTH + 1], 1.0)
            if T.get_thread_binding() == 0:
                T.atomic_add(out[WIDTH + 2], 1.0)

    return program


def search():
    @T.prim_func
    def program(x: floats(ROWS, WIDTH), out: floats(ROWS)):
        with T.Kernel(1, threads=64):
            row = T.get_thread_binding()
            total = T.alloc_var("float32", init=0.0)
            for j in T.serial(WIDTH):
                if x[row, j] > 1.5:
                    break
                if x[row, j] < 0:
                    continue
                total += x[row, j]
            while total > 1:
                total /= 2
            out[row] = total

    return program


def transposed_view():
    @T.prim_func
    def program(x: floats(8, 16), out: floats(128)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 16), "float32")
            turned = T.alloc_shared((16, 8), "float32")
            T.copy(x, tile)
            T.transpose(tile, turned)
            flat = T.reshape(turned, (128,))
            for i in T.Parallel(128):
                out[i] = flat[i + 1] if i < 127 else 0.0

    return program
