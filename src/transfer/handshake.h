/* Each side proves that it has the secret with an HMAC of both hellos. The side that connects goes
 * first, so a listener gives handshakes nothing to guess against. Only hellos_apply() needs the
 * lock.
 */
#pragma once

#include "transfer/transport.h"

extern service handshake_service;

/* The name of an engine's Unix socket. */
void engine_local_address(uint64_t incarnation, char address[ADDRESS_CAPACITY]);

/* Derives the key from `own`, or if that is NULL from the shared secret. */
int secret_load(const uint8_t *own, uint8_t key[PROOF_SIZE]);

/* A key for one purpose. `salt` may be NULL. */
void secret_derive(const uint8_t key[PROOF_SIZE], const char *purpose, const uint8_t *salt,
                   uint8_t derived[PROOF_SIZE]);

int hello_make(const carpool_engine *engine, const connection *connection, const transport *forced,
               peer_hello *hello);
bool hello_read(const char *body, size_t size, bool local, peer_hello *hello);

void hellos_digest(const void *first, size_t first_size, const void *second, size_t second_size,
                   uint8_t transcript[PROOF_SIZE]);
void hellos_apply(carpool_peer *peer, const peer_hello *ours, const peer_hello *theirs);

void proof_make(const carpool_engine *engine, const uint8_t transcript[PROOF_SIZE], bool connecting,
                void *proof);
bool proof_is_valid(const carpool_engine *engine, const uint8_t transcript[PROOF_SIZE],
                    bool connecting, const void *given, size_t size);
